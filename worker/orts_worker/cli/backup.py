"""The commands that take an experiment's state out and put it back."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from orts_worker.cli.options import with_settings
from orts_worker.cli.session import Key, Yes, confirm, in_deployment, tell_no_worker
from orts_worker.messages.errors import InvalidInput
from orts_worker.stream.settings import Settings

if TYPE_CHECKING:
    from orts_worker.stream.control import Control


@with_settings
def export(
    settings: Settings,
    key: Key,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Instead of standard output.")
    ] = None,
) -> None:
    """Write an experiment's whole state, to back it up or to move it.

    Example: orts-worker export checkout-button > checkout-button.orts
    """
    from orts_worker.stream.declaring import export_experiment

    if output is None and sys.stdout.isatty():
        raise InvalidInput("an export is not for the screen; redirect it, or give --output FILE")
    data = in_deployment(settings, partial(export_experiment, key=key))
    if output is None:
        sys.stdout.buffer.write(data)
    else:
        output.write_bytes(data)


@with_settings
def import_(
    settings: Settings,
    file: Annotated[Path, Argument(metavar="FILE", help="What `export` wrote.", exists=True, dir_okay=False)],
    yes: Yes = False,
) -> None:
    """Bring in an exported experiment, in place of any with the same key.

    Example: orts-worker import checkout-button.orts
    """
    from orts_worker.engine.exports import load_export
    from orts_worker.stream.declaring import import_experiment

    exported = load_export(file.read_bytes(), str(file))
    key = exported.experiment

    async def work(control: "Control") -> None:
        replacing = ", in place of the one that is there" if key in control.declared else ""
        confirm(f"Import {key} into {settings.name}{replacing}?", yes)
        if not await import_experiment(control, exported):
            tell_no_worker()
        print(f"{key}: imported")

    in_deployment(settings, work, create=True)
