"""What the declared experiments need a decoder or a file reader to take from each record."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from orts_worker.messages.definitions import Definition
from orts_worker.messages.goals import Where


@dataclass
class Demand:
    """The goals, conditions and attributes that some experiment needs from the records."""

    # Goals of which every conversion is wanted.
    goals: set[str] = field(default_factory=set)
    # For each goal, the conditions that narrow it, by the label under which their conversions are filed.
    narrowed: dict[str, dict[str, Where]] = field(default_factory=dict)
    # Goals whose conversions need a readable value.
    valued: set[str] = field(default_factory=set)
    # Goals whose conversions some metric counts whatever their values.
    counted: set[str] = field(default_factory=set)
    # For each experiment with segments, the paths at which each attribute may be found.
    attributes: dict[str, list[list[str]]] = field(default_factory=dict)

    def wants(self, goal: str) -> bool:
        return goal in self.goals or goal in self.narrowed

    @classmethod
    def of(cls, definitions: Mapping[str, Definition]) -> Self:
        demand = cls()
        for key, definition in definitions.items():
            if definition.input != "events":
                continue
            if definition.attributes:
                demand.attributes[key] = list(definition.attributes.values())
            for metric in definition.measured.values():
                goal = metric.goal or ""
                if metric.where:
                    demand.narrowed.setdefault(goal, {})[metric.label] = metric.where
                else:
                    demand.goals.add(goal)
                (demand.valued if metric.reward == "value" else demand.counted).add(goal)
                if metric.subtract:
                    demand.goals.add(metric.subtract)
                    demand.valued.add(metric.subtract)
        return demand
