"""Where the commands' files and progress bars go."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from orts_worker.messages.errors import InvalidInput

if TYPE_CHECKING:
    from rich.progress import Progress

Output = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Instead of standard output.")]


def writer(path: Path | None, what: str, *suffixes: str) -> Callable[[bytes], object]:
    """Writes to the file, or with none to standard output. A wrong place is refused before any work."""
    if path is None:
        if sys.stdout.isatty():
            raise InvalidInput(f"{what} is not for the screen; redirect it, or give --output FILE")
        return sys.stdout.buffer.write
    # In `replay --report a.csv b.csv` the page would replace the data.
    if suffixes and path.suffix.lower() not in suffixes:
        raise InvalidInput(f"the name of {what} must end in {suffixes[0]}, unlike {path}")
    if not path.parent.is_dir():
        raise InvalidInput(f"there is no folder {path.parent} to write {what} in")
    return path.write_bytes


def progress_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    return Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
