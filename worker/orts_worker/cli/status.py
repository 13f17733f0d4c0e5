"""Allocations, for people and for programs."""

import sys
from collections.abc import Iterable

import msgspec
from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from orts_worker.cli.remarks import remarks, when
from orts_worker.messages.outputs import Allocation, ArmFigures, Interval

_UNKNOWN = "-"
# Past this many experiments, each gets one line.
_MOST_IN_FULL = 10
_BAR = 12
_PIPE_WIDTH = 160


def print_allocations(allocations: Iterable[Allocation], as_json: bool) -> None:
    allocations = list(allocations)
    if as_json:
        sys.stdout.buffer.write(msgspec.json.Encoder().encode_lines(allocations))
        return
    console = Console(
        markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH
    )
    if len(allocations) > _MOST_IN_FULL:
        _print_overview(allocations)
        return
    for allocation in allocations:
        console.print(in_full(allocation))
        if len(allocations) == 1:
            console.print(_details(allocation))
        console.print()


def in_full(allocation: Allocation, *, bars: bool = False) -> RenderableType:
    batches = allocation.batches
    heading = Text.assemble(
        (allocation.experiment, "bold"),
        f"  {allocation.status}, {batches.fitted:,} batches fitted, {batches.skipped:,} skipped",
        f", last {when(batches.last)}" if batches.last else "",
    )
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("arm", overflow="fold")
    rate = "adj. value" if allocation.reward == "value" else "adj. rate"
    for name in ("share", "p_best", "exposures", "conv.", rate, "lift (95%)"):
        table.add_column(name, justify="right", overflow="fold")
    for arm in {**allocation.shares, **allocation.arms}:
        figures, share = allocation.arms.get(arm, ArmFigures()), allocation.shares.get(arm, 0.0)
        table.add_row(
            Text(arm if figures.state == "live" else f"{arm} ({figures.state})"),
            f"{'█' * round(share * _BAR):<{_BAR}} {share:6.1%}" if bars else f"{share:.1%}",
            _UNKNOWN if figures.p_best is None else f"{figures.p_best:.1%}",
            f"{figures.exposures:,}",
            f"{figures.conversions:,}",
            _rate(figures.adjusted_rate, allocation.reward),
            "reference" if arm == allocation.reference else _lift(figures.lift),
            style="bold" if arm == (allocation.winner or allocation.leader) else None,
        )
    return Group(
        heading, table, *(Text(text, "yellow" if urgent else "") for text, urgent in remarks(allocation))
    )


def _details(allocation: Allocation) -> RenderableType:
    drift = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    drift.add_column("arm", overflow="fold")
    for name in ("contrast", "sd", "loss", "excess sd", "level/contrast", "autocorr.", "implied decay"):
        drift.add_column(name, justify="right")
    for arm, f in allocation.arms.items():
        figures = (f.contrast, f.contrast_sd, f.expected_loss, f.contrast_excess_sd, f.level_contrast_ratio)
        drift.add_row(Text(arm), *map(_number, (*figures, f.autocorrelation, f.implied_decay)))
    events = msgspec.structs.asdict(allocation.events)
    tally = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in events.items() if count)
    return Group(
        *(("", drift) if allocation.batches.fitted else ()),
        *(("", Text(f"Events: {tally}.")) if tally else ()),
        "",
        *(Text(f"{when(change.time)}  {change.what}", "dim") for change in allocation.history),
    )


def _print_overview(allocations: list[Allocation]) -> None:
    # Plain lines: a rich table takes seconds over thousands of rows.
    rows = [("experiment", "status", "fitted", "skipped", "leader", "its share", "")]
    for a in allocations:
        leader = a.winner or a.leader
        share = _UNKNOWN if leader is None else f"{a.shares.get(leader, 0):.1%}"
        look = "needs a look" if any(urgent for _, urgent in remarks(a)) else ""
        rows.append(
            (
                a.experiment,
                a.status,
                str(a.batches.fitted),
                str(a.batches.skipped),
                leader or _UNKNOWN,
                share,
                look,
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _number(value: float | None) -> str:
    return _UNKNOWN if value is None else f"{value:.3g}"


def _rate(rate: float | None, reward: str) -> str:
    if rate is None:
        return _UNKNOWN
    return f"{rate:,.4g}" if reward == "value" else f"{100 * rate:.3g}%"


def _lift(lift: Interval | None) -> str:
    return _UNKNOWN if lift is None else f"{lift.estimate:+.1%} ({lift.low:+.0%}, {lift.high:+.0%})"
