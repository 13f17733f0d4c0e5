"""How fast ingest reads: which partitions wait in a catch-up, and how long live events gather."""

from collections.abc import Collection, Iterable

from aiokafka import TopicPartition

from orts_worker.batching.clock import Clock, Mark
from orts_worker.messages.definitions import Definition
from orts_worker.messages.times import MINUTE, SECOND
from orts_worker.stream.ingest.sources import Source

_SHORTEST_ROUND_SECONDS = 0.01
_BUSY_ROUND_SECONDS = 0.15
_LONGEST_ROUND_SECONDS = 1.0
_ROUND_RECORDS = 500
# Rounds lengthen slowly, so that the start of a burst is not taken for a trickle.
_GROWTH = 1.25


class Pace:
    """No round may last longer than `report_seconds`."""

    def __init__(self, report_seconds: float) -> None:
        self._longest = min(_LONGEST_ROUND_SECONDS, report_seconds)
        self._usual = _BUSY_ROUND_SECONDS
        # Each batch length in use, with how long after its start such a batch closes.
        self._terms: set[tuple[int, int]] = set()

    def declare(self, definitions: Iterable[Definition]) -> None:
        self._terms = {(d.batch_us, d.open_us) for d in definitions if d.input == "events"}

    def round_seconds(self, marks: Collection[Mark]) -> float:
        """How long the round that made these marks should last.

        Each round costs a record in every shard's log, so events gather, and for longer in a trickle.
        Rounds shorten as event time nears the close of a batch, so the event that closes it waits least.
        """
        records = sum(mark.end - mark.start for mark in marks)
        growth = min(_GROWTH, _ROUND_RECORDS / max(records, 1))
        self._usual = min(max(self._usual * growth, _BUSY_ROUND_SECONDS), self._longest)
        times = [mark.progress for mark in marks if mark.delivered and mark.progress]
        ends = (min(times), max(times)) if times else ()
        left = min(((life - time) % batch for time in ends for batch, life in self._terms), default=MINUTE)
        return min(max(left / SECOND / 2, _SHORTEST_ROUND_SECONDS), self._usual)

    def far_ahead(self, sources: Collection[Source], clock: Clock) -> set[TopicPartition]:
        """The partitions that should wait for the slowest one with a backlog, on this worker or another.

        Waiting for one that is fully read would stop the deliveries that make it idle.
        """
        own = {source.partition for source in sources}
        backlogs = [source.event_time for source in sources if source.behind]
        for topic in clock.subscribed:
            others = enumerate(clock.topics[topic].sources)
            backlogs += [s.progress for index, s in others if s.behind and (topic, index) not in own]
        slowest = min(filter(None, backlogs), default=None)
        if slowest is None:
            return set()
        lead = max(MINUTE, min((life for _, life in self._terms), default=0) // 2)
        return {s.partition for s in sources if s.event_time and s.event_time > slowest + lead}
