"""The commands that work on files. They import what they need when they run, so that --help is quick."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from orts_worker.cli.options import CommandFunction, with_settings
from orts_worker.cli.output import Output, progress_bar, writer
from orts_worker.cli.session import Key, in_deployment, tell
from orts_worker.messages.errors import MissingExtra
from orts_worker.messages.phrases import counted
from orts_worker.stream.settings import Settings

if TYPE_CHECKING:
    from rich.progress import Progress

    from orts_worker.offline.notes import ReadingNotes
    from orts_worker.offline.reading.options import ReadOptions
    from orts_worker.stream.deployment.control import Control

_PAGE = "the report", ".html", ".htm"

Files = Annotated[
    list[Path], Argument(help="CSV, JSON, Parquet or xlsx, or a zip or folder of them.", metavar="FILE...")
]


def _read_options(
    columns: Annotated[
        list[str] | None,
        Option(
            "--column",
            metavar="NAME=HEADER",
            help="Say which column is the experiment, arm, unit, time, type, goal, value, exposures or "
            "conversions. Repeatable. NAME= says that none is, and FILE:NAME=HEADER speaks of one file.",
        ),
    ] = None,
    cumulative: Annotated[bool | None, Option(help="Whether the counts are running totals.")] = None,
    experiment: Annotated[
        str | None, Option(metavar="KEY", help="The experiment of files that name none.")
    ] = None,
    exposure: Annotated[
        str | None, Option(metavar="ACTION", help="The action in a log that is the exposure.")
    ] = None,
    day_first: Annotated[
        bool | None, Option("--day-first/--month-first", help="How to read a date like 01/02/2027.")
    ] = None,
    skip_unreadable: Annotated[
        bool, Option("--skip-unreadable", help="List unreadable rows and go on without them.")
    ] = False,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The text's encoding if it is not UTF-8, such as cp1252.")
    ] = None,
    sheets: Annotated[
        list[str] | None,
        Option("--sheet", metavar="NAME", help="Read only this sheet of a workbook. Repeatable."),
    ] = None,
    blank: Annotated[
        Literal["zero", "skip"] | None,
        Option(help="Take a blank count of conversions for zero, or leave out the rows that have blanks."),
    ] = None,
    add_up: Annotated[
        bool, Option("--sum", help="Add up rows, sheets or files that look like repeats or different goals.")
    ] = False,
) -> "ReadOptions":
    """The flags about reading, each named as in `ReadOptions`."""
    flags = dict(locals())
    require_files_extra("polars")
    from orts_worker.offline.reading.headers import parse_columns
    from orts_worker.offline.reading.options import ReadOptions

    flags |= {"columns": parse_columns(columns or ()), "sheets": tuple(sheets or ())}
    return ReadOptions(**flags)


def _with_read_options(command: CommandFunction) -> CommandFunction:
    """Replace the command's `options` parameter by the flags about reading."""
    flags = inspect.signature(_read_options).parameters

    @wraps(command)
    def with_flags(**arguments: Any) -> None:
        options = _read_options(**{name: arguments.pop(name) for name in flags})
        command(options=options, **arguments)

    own = [each for each in inspect.signature(command).parameters.values() if each.name != "options"]
    with_flags.__dict__["__signature__"] = inspect.Signature([*own, *flags.values()])
    with_flags.__annotations__ = {each.name: each.annotation for each in (*own, *flags.values())}
    return with_flags


@_with_read_options
def replay(
    options: "ReadOptions",
    files: Files,
    experiments: Annotated[
        Path | None,
        Option(metavar="FILE", help="The experiments. Without it they are inferred from the files."),
    ] = None,
    batch: Annotated[
        str | None, Option(metavar="DURATION", help="The length of a batch, such as 1d.")
    ] = None,
    window: Annotated[
        str | None, Option(metavar="DURATION", help="How long after exposure a conversion counts.")
    ] = None,
    goal: Annotated[str | None, Option(metavar="NAME", help="The conversion that counts.")] = None,
    reward: Annotated[
        Literal["conversion", "value"] | None, Option(help="Compare the arms by conversions or by value.")
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also write a page for an analyst.")
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print each experiment's last allocation message.")
    ] = False,
    event_format: Annotated[
        str | None,
        Option(
            "--format",
            metavar="FORMAT",
            help="Each line is an event of segment, posthog or another preset, or of a mapping file.",
        ),
    ] = None,
) -> None:
    """Run the engine over files, with no servers.

    \b
    Examples:
      orts-worker replay counts.csv --report report.html
      orts-worker replay exposures.parquet orders.csv --window 7d
      orts-worker replay segment.jsonl.gz --format segment --goal "Order Completed"
      orts-worker replay players.xlsx --column conversions=retained --json
    """
    from orts_worker.cli.status import print_allocations
    from orts_worker.messages.experiments_file import load_experiments
    from orts_worker.offline.inference import Overrides
    from orts_worker.offline.replay import replay_files

    write = report and writer(report, *_PAGE)
    overrides = Overrides(batch, window, goal, reward)
    declared = None if experiments is None else load_experiments(experiments)
    options = replace(options, format=event_format)
    with _told() as (notes, progress):
        result = replay_files(files, declared, options, overrides, notes, progress)
    print_allocations(result.allocations.values(), as_json, live=False)
    if write:
        from orts_worker.views import html

        write(html.report(result.subjects(), notes.sentences()))
        tell(f"Wrote {report}.")


@with_settings
@_with_read_options
def send(
    settings: Settings,
    options: "ReadOptions",
    files: Files,
    goal: Annotated[
        str | None, Option(metavar="NAME", help="The goal of conversions that name none.")
    ] = None,
) -> None:
    """Produce the events in files, in time order, unless their batches are final.

    \b
    Examples:
      orts-worker send events.jsonl
      orts-worker send exposures.parquet orders.csv --experiment checkout-button
    """
    import asyncio

    from orts_worker.offline.reading.files import read_files
    from orts_worker.offline.send import send_recording

    options = replace(options, goal=goal, keep_ids=True, partial=True)

    async def read_and_send(control: "Control") -> None:
        declared = {key: each.definition for key, each in control.declared.items()}
        with _told() as (notes, progress):
            reading = progress.add_task("Reading", total=None)
            # In a thread, so that the connections stay alive through a long read.
            recording = await asyncio.to_thread(read_files, files, options.among(declared), notes)
            progress.remove_task(reading)
            topic = await send_recording(control, recording, goal, notes, progress)
        print(f"Sent {counted(len(recording), 'event')} to {topic}.")

    partly = (
        "Stopped, but some of the events may have been sent. "
        "If the files have times, send them again for the rest: nothing counts twice."
    )
    in_deployment(settings, read_and_send, if_interrupted=partly)


@with_settings
def report(settings: Settings, key: Key, output: Output = None) -> None:
    """Write one HTML page about an experiment, to show an analyst.

    Example: orts-worker report checkout-button -o report.html
    """
    from orts_worker.stream.page.journals import whole_subject
    from orts_worker.views import html

    write = writer(output, *_PAGE)
    write(html.report([in_deployment(settings, lambda control: whole_subject(control, key))]))


def require_files_extra(*modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise MissingExtra("this command", "files")


@contextmanager
def _told() -> Iterator[tuple["ReadingNotes", "Progress"]]:
    """Show progress, and then what was found. After an error that too helps to explain it."""
    from orts_worker.offline.notes import ReadingNotes

    notes = ReadingNotes()
    try:
        with progress_bar() as progress:
            yield notes, progress
    finally:
        for sentence in notes.sentences():
            tell(sentence)
