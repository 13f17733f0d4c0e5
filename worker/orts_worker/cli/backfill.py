"""The command that counts events which the workers read too early, or in the wrong way."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from orts_worker.cli.options import with_settings
from orts_worker.cli.output import progress_bar
from orts_worker.cli.session import By, Key, Reason, author, in_deployment, parse_moment, tell
from orts_worker.messages.errors import Failure, InvalidInput, OutcomeUnknown
from orts_worker.messages.phrases import counted
from orts_worker.messages.times import SECOND, parse_duration
from orts_worker.stream import wall
from orts_worker.stream.settings import Settings

if TYPE_CHECKING:
    from orts_worker.stream.deployment.control import Control


@with_settings
def backfill(
    settings: Settings,
    key: Key,
    since: Annotated[
        str, Option(metavar="TIME", help="A time, or a duration ago such as 2d.", show_default=False)
    ],
    by: By = None,
    reason: Reason = None,
) -> None:
    """Count the events that the topics still hold, from a time on. It is safe to repeat.

    Example: orts-worker backfill checkout-button --since 2d
    """
    start = _since(since)
    in_deployment(settings, lambda control: run_backfill(control, key, start), author=author(by, reason))


async def run_backfill(control: "Control", key: str, since: int) -> None:
    """Backfill with a progress bar, and say what came of it."""
    from orts_worker.stream.ingest.backfill import backfill
    from orts_worker.views.findings import backfill_command
    from orts_worker.views.formats import commonest, moment, printable

    with progress_bar() as bar:
        task = bar.add_task("Reading the event topics", total=None)
        try:
            summary = await backfill(
                control, key, since, lambda done, total: bar.update(task, completed=done, total=total)
            )
        except Failure as failure:
            if isinstance(failure, InvalidInput) or not control.change_sent:
                raise
            raise OutcomeUnknown(
                f"the backfill stopped midway: {failure}. To finish it: {backfill_command(key, since)}"
            ) from None
    found = f"{counted(summary.exposures, 'exposure')} and {counted(summary.conversions, 'conversion')}"
    if control.declaration(key).definition.input == "counts":
        found = counted(summary.counts, "counts message")
    print(f"{key}: {summary.reply}")
    tell(f"Read {counted(summary.records, 'record')}, with {found} for it.")
    for topic, time in summary.whole_from.items():
        tell(
            f"{topic} does not reach back to {moment(since)}: it has deleted records from before "
            f"{moment(time)}, and those cannot be counted."
        )
    if rejected := summary.rejections.total():
        tell(printable(f"{rejected:,} of them are rejected: {commonest(summary.rejections)}."))
    if not (summary.exposures or summary.counts):
        tell("It reads as the running workers do. `orts-worker doctor KEY` says why nothing fits.")


def _since(text: str) -> int:
    now = wall.now()
    try:
        since = now - parse_duration(text)
    except InvalidInput:
        try:
            since = parse_moment("--since", text)
        except InvalidInput as error:
            raise InvalidInput(f"{error}, or give a duration such as 2d") from None
    if since >= now:
        raise InvalidInput(f"--since: {text!r} is not in the past")
    return max(0, since // SECOND * SECOND)
