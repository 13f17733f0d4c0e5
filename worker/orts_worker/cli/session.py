"""What the commands share: reaching the deployment, and asking before what cannot be undone."""

import getpass
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, NamedTuple, TypeVar

import typer

from orts_worker.messages.errors import Failure, InvalidInput, LeftForNextWorker, OutcomeUnknown
from orts_worker.stream.settings import Settings

if TYPE_CHECKING:
    from orts_worker.stream.deployment.control import Control

_T = TypeVar("_T")

Key = Annotated[str, typer.Argument(metavar="KEY", help="The experiment.", show_default=False)]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
By = Annotated[
    str | None, typer.Option("--by", metavar="NAME", help="Who, for the history. By default the login name.")
]
Reason = Annotated[str | None, typer.Option("--reason", metavar="TEXT", help="Why, for the history.")]

_LONGEST_BY = 200
_LONGEST_REASON = 2_000
_STILL_PENDING = (
    "Stopped waiting, but a change that was sent is still pending. `orts-worker history KEY` lists it once "
    "it has taken effect. To finish an `import` or a `backfill`, run it again."
)


class Author(NamedTuple):
    """Who makes a change and why, for the history."""

    by: str | None = None
    reason: str | None = None


_NOBODY = Author()


def author(by: str | None, reason: str | None) -> Author:
    for flag, text, longest in (("--by", by, _LONGEST_BY), ("--reason", reason, _LONGEST_REASON)):
        if text and len(text) > longest:
            raise InvalidInput(f"{flag} is longer than the limit of {longest:,} characters")
        if text and text.encode(errors="replace").decode() != text:
            raise InvalidInput(f"{flag} is not UTF-8 text")
    return Author(by or _login_name(), reason or None)


def _login_name() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        # A container's user need not have one.
        return None


def in_deployment(
    settings: Settings,
    work: Callable[["Control"], Awaitable[_T]],
    *,
    create: bool = False,
    author: Author = _NOBODY,
    if_interrupted: str | None = None,
) -> _T:
    """Run `work` on a connection. Work that the history lists has an `author`.

    Any failure after a change was sent becomes `OutcomeUnknown`, and Ctrl-C says whether one was. Work with
    no author says so only if it has words for that, in `if_interrupted`.
    """
    import asyncio

    from orts_worker.stream.clients.rights import refusal_in
    from orts_worker.stream.deployment.control import open_control

    control = None

    async def connected() -> _T:
        nonlocal control
        async with open_control(settings, create=create) as control:
            control.tell, (control.by, control.reason) = tell, author
            return await work(control)

    try:
        return asyncio.run(connected())
    except KeyboardInterrupt:
        if if_interrupted or author is not _NOBODY:
            sent = if_interrupted or _STILL_PENDING
            tell(sent if control and control.change_sent else "Nothing was done.")
        raise
    except (InvalidInput, LeftForNextWorker, OutcomeUnknown):
        raise
    except Exception as error:
        if control is None or not control.change_sent:
            raise
        cause = refusal_in(error, settings) or (error if isinstance(error, Failure) else repr(error))
        advice = "" if author is _NOBODY else ". `orts-worker history KEY` lists it once it has"
        raise OutcomeUnknown(
            f"the change was sent and not confirmed, so it may have taken effect, or may yet: {cause}{advice}"
        ) from None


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


def parse_moment(flag: str, text: str) -> int:
    from datetime import datetime

    from orts_worker.messages.formats import parse_time
    from orts_worker.messages.times import from_datetime

    try:
        # 20270104 is a date, and 2027 no time at all.
        if text.isdecimal() and len(text) < 9:
            return from_datetime(datetime.fromisoformat(text))
        return parse_time(text)
    except ValueError:
        raise InvalidInput(f"{flag}: {text!r} is not a time; write it like 2027-01-04T10:00") from None


def tell_no_worker() -> None:
    tell("No worker is running. This takes effect when one starts: orts-worker run")


def tell(text: str) -> None:
    """Print to standard error, where all goes that is not a result."""
    print(text, file=sys.stderr)
