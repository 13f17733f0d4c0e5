"""Samples of all the event topics, to set beside what the experiments have counted."""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition

from orts_worker.counting.watermark import Watermark
from orts_worker.messages.errors import Failure
from orts_worker.messages.formats import RegistryUnavailable
from orts_worker.messages.times import MILLISECOND
from orts_worker.stream import wall
from orts_worker.stream.clients.kafka import open_reader, read_until
from orts_worker.stream.deployment.intake import Subscription
from orts_worker.stream.deployment.reader import DeploymentReader
from orts_worker.stream.doctor.sample import Sample
from orts_worker.stream.settings import Settings
from orts_worker.views.findings import Finding

_READ_SECONDS = 20


@dataclass
class Survey:
    """A sample of each event topic, or why there is none."""

    samples: dict[str, Sample] = field(default_factory=dict)
    # The topics that could not be sampled, and why.
    failures: dict[str, str] = field(default_factory=dict)
    # A backfill from this time reads all that the topics hold.
    oldest: int = field(default_factory=wall.now)

    @property
    def experiments(self) -> Counter[str]:
        return sum((sample.experiments for sample in self.samples.values()), Counter())

    @property
    def goals(self) -> Counter[str]:
        return sum((sample.goals for sample in self.samples.values()), Counter())

    def usable(self, key: str, read_by: Watermark | None = None) -> int:
        """How many sampled exposures or counts messages fit the experiment, or only those already read."""
        return sum(sample.usable(key, read_by) for sample in self.samples.values())

    def findings(self, topic: str) -> list[Finding]:
        if topic in self.failures:
            return [Finding("problem", self.failures[topic])]
        others_deliver = any(sample.has_events for sample in self.samples.values())
        return list(self.samples[topic].findings(others_deliver))


async def _workers_subscription(reader: DeploymentReader) -> Subscription:
    """The running workers' own. With none running, our settings, if any, say more about the next one."""
    settings, stored = reader.settings, await reader.subscription()
    if stored and (not _names_events(settings) or await reader.any_worker()):
        return stored
    topics = settings.event_topics or tuple(await reader.event_topics())
    return Subscription.of(replace(settings, event_topics=topics))


def _names_events(settings: Settings) -> bool:
    return bool(settings.event_topics) or settings.event_format != Settings.event_format


async def survey_topics(reader: DeploymentReader, size: int) -> Survey:
    """Read the last `size` records of each event topic."""
    survey, subscription = Survey(), await _workers_subscription(reader)
    registry = reader.settings.schema_registry_url
    if subscription.uses_registry and not registry:
        return survey
    for topic, decoder in subscription.decoders(registry).items():
        if not (partitions := reader.partitions_of([topic])):
            continue
        sample = Sample(reader.declared, subscription.formats[topic].name)
        try:
            async with open_reader(reader.settings) as consumer:
                consumer.assign(partitions)
                firsts = await consumer.offsets_for_times(dict.fromkeys(partitions, 0))
                for records in await _latest_records(consumer, partitions, size):
                    sample.add(records, decoder)
        except (RegistryUnavailable, Failure) as error:
            survey.failures[topic] = str(error)
            continue
        survey.samples[topic] = sample
        stamps = [first.timestamp * MILLISECOND for first in firsts.values() if first]
        survey.oldest = min([survey.oldest, *stamps])
    return survey


async def _latest_records(
    consumer: AIOKafkaConsumer, partitions: list[TopicPartition], size: int
) -> list[list[Any]]:
    records: dict[int, list[Any]] = {partition.partition: [] for partition in partitions}
    starts, ends = await consumer.beginning_offsets(partitions), await consumer.end_offsets(partitions)
    for partition, end in ends.items():
        consumer.seek(partition, max(starts[partition], end - max(1, size // len(partitions))))
    # What has come by then is still a sample.
    with suppress(TimeoutError):
        async with asyncio.timeout(_READ_SECONDS):
            async for record in read_until(consumer, ends):
                records[record.partition].append(record)
    return [own for own in records.values() if own]
