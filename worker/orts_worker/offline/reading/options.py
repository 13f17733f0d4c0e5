"""What a user may tell us about files that do not explain themselves."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeVar

import polars as pl
from msgspec import structs

from orts_worker.messages.definitions import Definition
from orts_worker.messages.demand import Demand
from orts_worker.messages.errors import InvalidInput

UNNAMED_GOAL = "conversion"
_Texts = TypeVar("_Texts", pl.Series, pl.Expr)


def as_events(definition: Definition) -> Definition:
    """The experiment as it would be declared for events. A metric with no goal takes its own name."""
    if definition.input == "events":
        return definition
    metrics = {
        name: structs.replace(each, goal=each.goal or name) for name, each in definition.metrics.items()
    }
    return structs.replace(definition, input="events", goal=definition.goal or UNNAMED_GOAL, metrics=metrics)


class NamedColumn(NamedTuple):
    """One `--column`. An empty header says that no column has the role, and an empty file means all files."""

    role: str
    header: str
    file: str = ""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The flags about reading, and the experiments that the files are read for."""

    columns: tuple[NamedColumn, ...] = ()
    sheets: tuple[str, ...] = ()
    encoding: str | None = None
    # Whether counts are running totals, where the user has said.
    cumulative: bool | None = None
    # Rows, sheets or files that look like repeats or like different goals are to be added up.
    add_up: bool = False
    # What a blank count or outcome means.
    blank: Literal["zero", "skip"] | None = None
    # The experiment of the rows that name none.
    experiment: str | None = None
    # The action that means an exposure.
    exposure: str | None = None
    goal: str | None = None
    # How to read 01/02/2024, where the file does not show.
    day_first: bool | None = None
    skip_unreadable: bool = False
    # A preset or a mapping file, for lines that are events as the worker would get them.
    format: str | None = None
    # Sum counts into batches of this length, in microseconds.
    batch: int | None = None
    # The reward is the value, whatever is declared.
    by_value: bool = False
    # Keep ids as text. A replay needs only their hashes, which are smaller and sort faster.
    keep_ids: bool = False
    # Exposures and their conversions may come in different calls, as they may to `send`.
    partial: bool = False
    declared: Mapping[str, Definition] = field(default_factory=dict)

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InvalidInput(f"--encoding: there is no text encoding called {self.encoding!r}") from None

    def as_ids(self, texts: _Texts) -> _Texts:
        return texts if self.keep_ids else texts.hash()

    def among(self, declared: Mapping[str, Definition]) -> "ReadOptions":
        """Read for these experiments. Where there is only one, files need not name it."""
        only = next(iter(declared)) if len(declared) == 1 else None
        return replace(self, declared=declared, experiment=self.experiment or only)

    @cached_property
    def demand(self) -> Demand:
        """Rows of counts have columns too, so every experiment is taken as one of events."""
        return Demand.of({key: as_events(each) for key, each in self.declared.items()})

    @cached_property
    def valued(self) -> bool:
        return self.by_value or bool(self.demand.valued)

    @cached_property
    def goals(self) -> set[str]:
        """The experiments' own goals."""
        return {self.goal} if self.goal else {each.goal for each in self._meant if each.goal}

    @cached_property
    def further_goals(self) -> dict[str, str]:
        """Each name by which a column or a file may stand for a further metric, with its goal."""
        goals: dict[str, str] = {}
        for definition in self._meant:
            for name, metric in definition.measured.items():
                own = metric.goal if metric.goal and metric.goal not in self.goals else name
                goals |= {name: own, own: own, metric.subtract or "": metric.subtract or ""}
        return {name: goal for name, goal in goals.items() if name and name not in self.goals}

    @property
    def _meant(self) -> list[Definition]:
        chosen = self.declared.get(self.experiment or "")
        return [chosen] if chosen else list(self.declared.values())
