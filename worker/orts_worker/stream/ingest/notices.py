"""What ingest tells others: commands of how it reads, and operators of workers that read other topics."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from orts_worker.counting.watermark import Watermark
from orts_worker.stream.deployment.control import Control
from orts_worker.stream.deployment.intake import Intake, Subscription, store_intake, store_subscription
from orts_worker.stream.ingest.rejections import RejectionWatch
from orts_worker.stream.service import Service
from orts_worker.stream.vitals import Vitals

log = logging.getLogger(__name__)

_INTAKE_SECONDS = 0.5
_SUBSCRIPTION_SECONDS = 5.0
_COMPARE_SECONDS = 1.0


class Notices(Service):
    """Tells commands how this worker reads, and warns when the workers' topics differ.

    It runs beside the rounds of ingest, and holds none of them up.
    """

    def __init__(
        self,
        control: Control,
        vitals: Vitals,
        watches: Mapping[str, RejectionWatch],
        watermark: Callable[[], Awaitable[Watermark]],
    ) -> None:
        super().__init__()
        self._control, self._settings = control, control.settings
        self._vitals = vitals
        self._watches = watches
        self._watermark = watermark
        self._subscription = Subscription.of(control.settings)

    async def introduce(self) -> None:
        """Tell commands which topics the workers read, and in which formats."""
        store = partial(store_subscription, self._control.redis, self._settings.name, self._subscription)
        await self._vitals.retrying("tell commands how it reads", store)

    @Service.task
    async def _inform_commands(self) -> None:
        stored: dict[str, Intake] = {}
        introduced_at = time.monotonic()
        while True:
            await asyncio.sleep(_INTAKE_SECONDS)
            # Redis may have been emptied since.
            if time.monotonic() >= introduced_at + _SUBSCRIPTION_SECONDS:
                await self.introduce()
                introduced_at = time.monotonic()
            for topic, watch in self._watches.items():
                if (intake := watch.intake) and intake is not stored.get(topic):
                    store = partial(store_intake, self._control.redis, self._settings.name, intake)
                    await self._vitals.retrying("tell commands how it reads", store)
                    stored[topic] = intake

    @Service.task
    async def _compare_topics(self) -> None:
        """Say so while the workers disagree on the event topics. One that lacks a topic is not ready."""
        told: list[str] = []
        while True:
            await asyncio.sleep(_COMPARE_SECONDS)
            disputed = sorted((await self._watermark()).disputed)
            if disputed and disputed != told:
                log.warning(
                    "not all workers read %s, so batches wait for it until they do, or until none has for "
                    "ORTS_OUTAGE; give them all the same ORTS_EVENT_TOPICS",
                    " and ".join(disputed),
                )
            told = disputed
            if lacking := [topic for topic in disputed if topic not in self._settings.sources]:
                self._vitals.waiting["topics"] = (
                    f"does not read {' and '.join(lacking)}, as other workers did"
                )
            else:
                self._vitals.resume("topics")
