"""What the commands share: reaching the deployment, and asking before what cannot be undone."""

import signal
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from orts_worker.messages.errors import Failure, InvalidInput
from orts_worker.stream.settings import Settings

if TYPE_CHECKING:
    from orts_worker.stream.deployment.control import Control

_T = TypeVar("_T")

Key = Annotated[str, typer.Argument(metavar="KEY", help="The experiment.", show_default=False)]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


def in_deployment(
    settings: Settings, work: Callable[["Control"], Awaitable[_T]], *, create: bool = False
) -> _T:
    import asyncio

    from orts_worker.stream.deployment.control import NO_OWNER_SECONDS, open_control

    async def connected() -> _T:
        async with open_control(settings, create=create) as control:
            control.on_no_worker = lambda: tell(
                f"No worker has this experiment. Waiting up to {NO_OWNER_SECONDS:g} s for one to take it up."
            )
            return await work(control)

    return asyncio.run(connected())


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    # asyncio's own handler would put Ctrl-C off until the question had been answered.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        agreed = typer.confirm(f"{question} This cannot be undone.", err=True)
    except typer.Abort:
        print(file=sys.stderr)
        raise InvalidInput("no answer, so nothing was done; give --yes to go on without one") from None
    finally:
        signal.signal(signal.SIGINT, handler)
    if not agreed:
        raise Failure("nothing was done")


def tell_no_worker() -> None:
    tell("No worker is running. This takes effect when one starts: orts-worker run")


def tell(text: str) -> None:
    """For all that is not a result."""
    print(text, file=sys.stderr)
