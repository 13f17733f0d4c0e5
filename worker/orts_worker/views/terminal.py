"""An allocation as a terminal shows it."""

from collections.abc import Iterator, Sequence

import msgspec
from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text

from orts_worker.messages.intervals import Interval
from orts_worker.messages.outputs import Allocation, MetricFigures
from orts_worker.messages.phrases import counted
from orts_worker.views import formats, tables
from orts_worker.views.findings import (
    NextStep,
    described,
    findings,
    guard_standing,
    metric_terms,
    metric_wait,
)
from orts_worker.views.formats import UNKNOWN, printable, when
from orts_worker.views.overview import OverviewRow, in_order
from orts_worker.views.tables import arms_of, counted_units, counts_of
from orts_worker.views.verdict import method, verdict

_CHANGES_SHOWN = 20
_ARMS_SHOWN = 12
_SEGMENT_VALUES_SHOWN = 8
_NAME_WIDTH = 24
_GAP = 2
_REFERENCE = "reference"
_LIFT = "lift (likely range)"


def in_full(allocation: Allocation, *, live: bool = True) -> RenderableType:
    """The arms, the verdict and the findings, and then the metrics and the segments."""
    batches = allocation.batches
    heading = Text.assemble(
        (allocation.experiment, "bold"),
        f"  {allocation.status}, {counted(batches.fitted, 'batch', 'batches')} fitted",
        f", {batches.skipped:,} skipped" if batches.skipped else "",
        f", last {when(batches.last)} UTC" if batches.last else "",
    )
    about = [allocation.description, allocation.owner and f"Owner: {allocation.owner}"]
    parts: list[RenderableType] = [heading]
    parts += [Text(printable(" ".join(line.split()))) for line in about if line]
    parts += [_arms(allocation), Text(), *_words(allocation, live)]
    for name, metric in allocation.metrics.items():
        parts += [Text(), *_metric(allocation, name, metric)]
    for attribute in (name for name, values in allocation.breakdown.items() if values):
        parts += [Text(), *_attribute(allocation, attribute)]
    return Group(*parts)


def statistics(allocation: Allocation) -> Iterator[RenderableType]:
    yield Group(*map(Text, method(allocation)))
    columns = {
        "\n".join(heading.rsplit(" ", 1)): [
            formats.statistic(getattr(arm, field)) for arm in allocation.arms.values()
        ]
        for heading, field in tables.STATISTICS.items()
    }
    if allocation.batches.fitted and (known := _known(columns)):
        yield _Figures("arm", list(map(Text, allocation.arms)), known, list(columns)[:2:-1])


def record(allocation: Allocation) -> Iterator[RenderableType]:
    events = msgspec.structs.asdict(allocation.events)
    if tally := ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in events.items() if count):
        yield Text(f"Events: {tally}.")
    if allocation.history:
        history = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, _GAP))
        if len(allocation.history) > _CHANGES_SHOWN:
            history.add_row("earlier", "see `orts-worker history`", style="dim")
        for change in allocation.history[-_CHANGES_SHOWN:]:
            history.add_row(when(change.time), Text(printable(described(change))), style="dim")
        yield history


def overview(allocations: Sequence[Allocation], *, live: bool = True) -> Iterator[str]:
    """A line for each experiment. Plain lines, since a rich table takes seconds over thousands of rows."""
    rows: list[tuple[str, ...]] = [
        ("experiment", "status", "exposures", "fitted", "skipped", "leader", "its share", "")
    ]
    for summary in in_order(OverviewRow.of(each, live=live) for each in allocations):
        each = summary.allocation
        leader = each.winner or each.leader
        counts = (f"{count:,}" for count in (counted_units(each), each.batches.fitted, each.batches.skipped))
        share = UNKNOWN if leader is None else formats.share(each.shares.get(leader, 0))
        need = summary.label.lower() if summary.need in ("decision", "look") else ""
        rows.append((each.experiment, each.status, *counts, leader or UNKNOWN, share, need))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def with_step(text: str, step: NextStep | None, indent: int) -> str:
    """Join a text and its step for output that is not wrapped. Each command has a line of its own."""
    lines = [f"{text} {step.text}", *step.commands] if step else [text]
    return f"\n{' ' * indent}".join(map(printable, lines))


class _CommandLine:
    """A command for the reader to copy, which is therefore never wrapped."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Segment(f"  {self._text}\n", console.get_style("cyan"))


class _Figures:
    """Figures are never cut or wrapped. Where they leave the names too little room, `spare` columns go."""

    def __init__(
        self, heading: str, rows: list[Text], columns: dict[str, list[str]], spare: Sequence[str]
    ) -> None:
        self._heading, self._rows, self._columns, self._spare = heading, rows, columns, spare

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        widths = {
            name: max(map(cell_len, [*name.splitlines(), *cells])) + _GAP
            for name, cells in self._columns.items()
        }
        room = options.max_width - min(
            _NAME_WIDTH, max(row.cell_len for row in [Text(self._heading), *self._rows])
        )
        for name in self._spare:
            if sum(widths.values()) > room:
                widths.pop(name, None)
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        table.add_column(self._heading, overflow="fold")
        for name in widths:
            table.add_column(name, justify="right", no_wrap=True)
        for index, row in enumerate(self._rows):
            table.add_row(row, *(self._columns[name][index] for name in widths), style=row.style)
        yield table


def _words(allocation: Allocation, live: bool) -> Iterator[RenderableType]:
    said = verdict(allocation, live=live)
    lines: list[tuple[str, str, NextStep | None]] = [(said.headline, "bold", None)]
    lines += [(reason, "", None) for reason in said.reasons]
    lines += [("", "", said.step)] if said.step else []
    for finding in findings(allocation, live=live):
        lines.append((finding.text, "yellow" if finding.level == "warning" else "dim", finding.step))
    for text, style, step in lines:
        yield Text(printable(f"{text} {step.text}".lstrip() if step else text), style)
        yield from map(_CommandLine, step.commands if step else ())


def _arms(allocation: Allocation) -> RenderableType:
    arms, rate = arms_of(allocation), _rate_heading(allocation.reward)
    counts = [counts_of(allocation, arm) for arm in arms]
    columns = {
        "share": [
            formats.share(allocation.shares.get(arm, 0.0)) if f.state == "live" else f.state
            for arm, f in arms.items()
        ],
        "exposures": [f"{each.exposures:,}" for each in counts],
        "conv.": [f"{each.conversions:,}" for each in counts],
        rate: [formats.rate(f.adjusted_rate, allocation.reward) for f in arms.values()],
        _LIFT: [_lift(allocation, arm, f.lift) for arm, f in arms.items()],
        "chance best": [formats.chance(f.p_best) for f in arms.values()],
    }
    names = [Text(arm, "bold" if arm == (allocation.winner or allocation.leader) else "") for arm in arms]
    return _Figures("arm", names, _known(columns), spare=["conv.", "exposures", rate])


def _metric(allocation: Allocation, name: str, metric: MetricFigures) -> Iterator[RenderableType]:
    yield Text.assemble((name, "bold"), f"  {metric_terms(metric)}")
    if not metric.batches:
        yield Text(metric_wait(metric))
        return
    shown = tables.foremost(allocation, _ARMS_SHOWN, metric.breached)
    arms, rate = {arm: metric.arms[arm] for arm in shown if arm in metric.arms}, _rate_heading(metric.reward)
    columns = {
        "exposures": [f"{f.exposures:,}" for f in arms.values()],
        "conv.": [f"{f.conversions:,}" for f in arms.values()],
        rate: [formats.rate(f.adjusted_rate, metric.reward) for f in arms.values()],
        _LIFT: [_lift(allocation, arm, f.lift) for arm, f in arms.items()],
        "guard": [guard_standing(allocation, metric, arm) for arm in arms],
    }
    yield _Figures("arm", list(map(Text, arms)), _known(columns), spare=["exposures", "conv."])
    if more := len(metric.arms) - len(arms):
        yield Text(f"`--json` has {counted(more, 'more arm')}.", "dim")


def _attribute(allocation: Allocation, attribute: str) -> Iterator[RenderableType]:
    values = allocation.breakdown[attribute]
    arms = tables.segment_arms(allocation, attribute, _ARMS_SHOWN // 2)
    cells = [
        (value, arm, segment.arms[arm], arm == segment.leader)
        for value, segment in list(values.items())[:_SEGMENT_VALUES_SHOWN]
        for arm in arms
        if arm in segment.arms
    ]
    rows = [
        Text(printable(f"{formats.segment_value(value)}: {arm}"), "bold" if leads else "")
        for value, arm, _, leads in cells
    ]
    columns = {
        "exposures": [f"{f.exposures:,}" for _, _, f, _ in cells],
        "conv.": [f"{f.conversions:,}" for _, _, f, _ in cells],
        _LIFT: [_lift(allocation, arm, f.lift) for _, arm, f, _ in cells],
        "chance best": [formats.chance(f.p_best) for _, _, f, _ in cells],
    }
    yield _Figures(f"by {attribute}", rows, _known(columns), spare=["conv.", "exposures"])
    if (more := len(values) - _SEGMENT_VALUES_SHOWN) > 0:
        yield Text(f"`--json` and the page have {counted(more, 'rarer value')}.", "dim")


def _known(columns: dict[str, list[str]]) -> dict[str, list[str]]:
    """On a first day the counts are all that there is to see, and need the room."""
    return {name: cells for name, cells in columns.items() if set(cells) - {UNKNOWN, _REFERENCE, ""}}


def _rate_heading(reward: str) -> str:
    return "value" if reward == "value" else "rate"


def _lift(allocation: Allocation, arm: str, lift: Interval | None) -> str:
    if arm == allocation.reference:
        return _REFERENCE
    return f"{formats.lift(lift.estimate)} ({formats.lift_range(lift)})" if lift else UNKNOWN
