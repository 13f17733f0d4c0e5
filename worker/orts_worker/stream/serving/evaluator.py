"""Gives a unit its arm, keeps it there, and queues the exposure."""

import logging
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import msgspec

from orts_worker.client.assignment import attribute_text
from orts_worker.client.routing import Routing
from orts_worker.client.sticky import StickyArms
from orts_worker.messages.limits import MAX_NAME_LENGTH
from orts_worker.messages.outputs import Allocation
from orts_worker.stream.serving.exposure_format import ExposureFormat, Paths, Template
from orts_worker.stream.serving.exposure_queue import Delivery, ExposureQueue

log = logging.getLogger(__name__)

_MOST_EXPERIMENTS = 20_000


class Evaluation(NamedTuple):
    """The answer for one unit in one experiment. `exposure` is None where none was due."""

    arm: str
    sticky: bool
    exposure: Delivery | None


class Evaluator:
    """Answers from memory and Redis, and never waits for Kafka. `counts` tallies its answers."""

    def __init__(self, sticky: StickyArms, format_: ExposureFormat, exposures: ExposureQueue) -> None:
        self.counts: Counter[tuple[bool, Delivery | None]] = Counter()
        self._sticky = sticky
        self._format = format_
        self._exposures = exposures
        self._template = lru_cache(_MOST_EXPERIMENTS)(self._new_template)
        self._prepared: dict[str, tuple[Allocation, Routing, Template | None]] = {}

    async def evaluate(
        self, allocation: Allocation, unit: str, context: Mapping[str, object], *, seen: bool
    ) -> Evaluation:
        """Give a unit its arm, and queue an exposure if the arm is `seen`."""
        prepared = self._prepared.get(allocation.experiment)
        _, routing, template = (
            prepared if prepared and prepared[0] is allocation else self._prepare(allocation)
        )
        attributes = {
            name: attribute_text(context.get(name))[:MAX_NAME_LENGTH] for name in allocation.attributes
        }
        drawn = routing.assign(unit, attributes)
        kept = await self._sticky.keep(routing, unit, drawn, seen=seen)
        arm, delivery = kept or drawn, None
        if seen and allocation.input == "events":
            template = template or self._prepare(allocation, with_template=True)[2]
            delivery = (
                self._exposures.add(template.fill(arm, unit, [*attributes.values()])) if template else "lost"
            )
        self.counts[kept is not None, delivery] += 1
        return Evaluation(arm, kept is not None, delivery)

    def _prepare(
        self, allocation: Allocation, *, with_template: bool = False
    ) -> tuple[Allocation, Routing, Template | None]:
        """A template takes a millisecond to check, and a bulk evaluation of every experiment needs none."""
        if len(self._prepared) > _MOST_EXPERIMENTS:
            self._prepared.clear()
        routing, template = msgspec.convert(allocation, Routing, from_attributes=True), None
        if with_template:
            paths = tuple(map(tuple, allocation.attributes.values()))
            template = self._template(allocation.experiment, tuple(allocation.shares), paths)
        prepared = self._prepared[allocation.experiment] = allocation, routing, template
        return prepared

    def _new_template(self, experiment: str, arms: tuple[str, ...], paths: Paths) -> Template | None:
        if not (template := self._format.template(experiment, arms, paths)):
            log.warning("the exposures of %s are lost: the event format would not count them", experiment)
        return template
