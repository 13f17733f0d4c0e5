"""What an experiment measures: its goal, and any further metrics."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.limits import MAX_METRICS, MAX_NAME_LENGTH, MAX_OPEN_BATCHES, MAX_VALUE
from orts_worker.messages.times import parse_duration

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
Duration = Annotated[str, Meta(description="A duration such as 30s, 5m, 1h or 7d.")]
Positive = Annotated[float, Meta(gt=0, le=MAX_VALUE)]
# The experiments file may also spell these two as 20% or 1/5.
Share = Annotated[float, Meta(ge=0, le=1, description="A part of the traffic.")]
Margin = Annotated[float, Meta(ge=0, le=100, description="A part of the reference's rate.")]
Reward = Literal["conversion", "value"]
Better = Literal["higher", "lower"]
# A mapping's condition: every `path: value` of one group, or of any of several groups.
Where = dict[str, str | list[str]] | list[dict[str, str | list[str]]]

# Where metrics are listed by name, this stands for the experiment's own goal.
GOAL = ""
# No declared name has a control character, so a narrowed goal cannot be mistaken for a plain one.
_NARROWED = "\x1f"
_COUNTED_BY = ("goal", "where", "reward", "cap", "subtract", "window")


class Metric(Struct, frozen=True, kw_only=True, dict=True, forbid_unknown_fields=True):
    """One thing that is measured for each enrolled unit. With no `window` it has the experiment's."""

    goal: Name | None = None
    where: Where | None = None
    reward: Reward = "conversion"
    cap: Positive | None = None
    subtract: Name | None = None
    window: Duration | None = None
    better: Better = "higher"
    guard: Margin | None = None

    @cached_property
    def label(self) -> str:
        """The goal under which the decoder files the conversions that meet `where`."""
        if not self.where:
            return self.goal or ""
        return f"{self.goal}{_NARROWED}{msgspec.json.encode(self.where, order='sorted').decode()}"

    def measures_as(self, other: "Metric") -> bool:
        """Whether counts taken for `other` hold for this one too. If not, a changed metric starts afresh."""
        return all(getattr(self, name) == getattr(other, name) for name in _COUNTED_BY)

    @cached_property
    def window_us(self) -> int:
        """The window in microseconds, which each metric of `Definition.measured` has."""
        return parse_duration(self.window or "")


def check_measured(measured: Mapping[str, Metric], from_events: bool, batch_us: int, grace_us: int) -> None:
    """Refuse a goal or a metric that cannot be counted as it is declared."""
    if len(measured) - 1 > MAX_METRICS:
        raise InvalidInput(f"{len(measured) - 1:,} metrics are more than the limit of {MAX_METRICS}")
    for name, metric in measured.items():
        try:
            _check_keys(metric, from_events)
            if batch_us + metric.window_us + grace_us > MAX_OPEN_BATCHES * batch_us and from_events:
                raise InvalidInput(
                    f"a window of {metric.window} keeps more than {MAX_OPEN_BATCHES:,} batches open; "
                    "use longer batches or a shorter window"
                )
        except InvalidInput as error:
            raise InvalidInput(str(error) if name == GOAL else f"metrics: {name!r}: {error}") from None


def _check_keys(metric: Metric, from_events: bool) -> None:
    if from_events and metric.goal is None:
        raise InvalidInput("a goal is needed: the conversion that counts")
    for key, purpose in ("cap", "limits one unit's value"), ("subtract", "lowers a unit's value"):
        if getattr(metric, key) is not None and (metric.reward != "value" or not from_events):
            raise InvalidInput(f"{key} {purpose}, so it needs `reward: value` and `input: events`")
    if metric.where and not from_events:
        raise InvalidInput("where picks among events, so it needs `input: events`")
    if metric.subtract is not None and metric.subtract == metric.goal:
        raise InvalidInput("subtract names the goal itself, which would leave nothing")
    if metric.guard is not None and metric.better == "higher" and metric.guard >= 1:
        raise InvalidInput(
            "nothing can fall by 100% or more, so this guard would never act; "
            "if more of this metric is worse, add `better: lower`"
        )
