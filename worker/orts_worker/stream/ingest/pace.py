"""How fast ingest goes: which partitions wait in a catch-up, and how long live events gather."""

from collections.abc import Collection, Iterable

from aiokafka import TopicPartition

from orts_worker.counting.watermark import ProgressReport, Watermark
from orts_worker.messages.definitions import Definition
from orts_worker.messages.times import MILLISECOND, MINUTE, SECOND
from orts_worker.stream.ingest.partitions import PartitionReader

_SHORTEST_ROUND = 10 * MILLISECOND
_BUSY_ROUND = 150 * MILLISECOND
_LONGEST_ROUND, _LONGEST_GATHERING = SECOND, 2 * SECOND
_ROUND_RECORDS, _BACKLOG_RECORDS = 500, 400_000
# Rounds lengthen slowly, so that the start of a burst is not taken for a trickle.
_GROWTH = 1.25

# A chunk costs some kilobytes, in every shard's log. A trickle gets one this often, once it has used up a
# reserve that fills while all is quiet.
_TRICKLE_CHUNK = 10 * SECOND
_RESERVE = 60 * _TRICKLE_CHUNK
# A shard's timers run on its log's time, so it hears from us twice more when events have stopped.
_FOLLOW_UP = 3 * SECOND


class ChunkSchedule:
    """Says when ingest writes to the shard log. Times are by a clock that never steps back."""

    def __init__(self, longest_silence: int) -> None:
        self._longest_silence = longest_silence
        self._sent_at: int | None = None
        self._follow_ups = 0
        self._gathers = False
        # The reserve is full at this time.
        self._refilled_at = 0

    def is_due(self, records: int, now: int) -> bool:
        """`records` have been read since the last chunk."""
        if self._sent_at is None or records >= _ROUND_RECORDS or now >= self._sent_at + self._longest_silence:
            return True
        wanted = records > 0 or (self._follow_ups > 0 and now >= self._sent_at + _FOLLOW_UP)
        return wanted and self._refilled_at + _TRICKLE_CHUNK <= now + _RESERVE

    def gathers_backlog(self, reports: Collection[ProgressReport], now: int) -> bool:
        """Whether to read on before sending. Each chunk has a fixed cost in every shard."""
        longest = min(_LONGEST_GATHERING, self._longest_silence)
        recent = self._sent_at is not None and now < self._sent_at + longest
        small = sum(report.end - report.start for report in reports) < _BACKLOG_RECORDS
        unfinished = [r for r in reports if r.drained_at is None and r.end > r.start]
        # The end of a backlog goes in one piece, or the shards would decide twice in quick succession.
        self._gathers = recent and small and any(self._gathers or report.behind for report in unfinished)
        return self._gathers

    def sent(self, records: int, now: int) -> None:
        self._sent_at, self._follow_ups = now, 2 if records else self._follow_ups - 1
        if records < _ROUND_RECORDS:
            self._refilled_at = min(max(self._refilled_at, now) + _TRICKLE_CHUNK, now + _RESERVE)


class Pace:
    """Fits the rounds of ingest to the times at which batches end and close."""

    def __init__(self, longest_round: int) -> None:
        self._longest = min(_LONGEST_ROUND, longest_round)
        self._usual: float = _BUSY_ROUND
        # Each batch length in use, with how long after its start such a batch closes.
        self._lives: set[tuple[int, int]] = set()

    def declare(self, definitions: Iterable[Definition]) -> None:
        self._lives = {(d.batch_us, d.open_us) for d in definitions if d.input == "events"}

    def rest(self, reports: Collection[ProgressReport], began: int, now: int) -> float:
        """How long to wait after a round that read all there was, and made these reports.

        Each round costs a record in every shard's log, so events gather, and for longer in a trickle.
        Rounds shorten as event time nears the close of a batch, so the event that closes it waits least.
        """
        records = sum(report.end - report.start for report in reports)
        growth = min(_GROWTH, _ROUND_RECORDS / max(records, 1))
        self._usual = min(max(self._usual * growth, _BUSY_ROUND), self._longest)
        length = min(max(self._to_next_close(reports, began) / 2, _SHORTEST_ROUND), self._usual)
        # aiokafka fetches a round ahead, so after a long round most of what has come is still unread.
        fetched_at = min((report.drained_at or began for report in reports), default=began)
        return max(0, length - max(0, now - min(began, fetched_at + self._usual)))

    def nears_a_close(self, reports: Collection[ProgressReport], now: int) -> bool:
        return self._to_next_close(reports, now) < 4 * _BUSY_ROUND

    def passes_a_deadline(self, before: int | None, after: int | None) -> bool:
        """Whether a period ends or a batch closes between two event times."""
        if before is None or after is None:
            return before != after
        return any(
            (before - shift) // batch != (after - shift) // batch
            for batch, life in self._lives
            for shift in (0, life)
        )

    def far_ahead(self, sources: Collection[PartitionReader], watermark: Watermark) -> set[TopicPartition]:
        """The partitions that should wait for the slowest one with a backlog, on this worker or another.

        Waiting for one that is fully read would stop the deliveries that make it idle.
        """
        own = {source.partition for source in sources}
        backlogs = [source.event_time for source in sources if source.behind]
        for topic in watermark.subscribed:
            others = enumerate(watermark.topics[topic].sources)
            backlogs += [s.progress for index, s in others if s.behind and (topic, index) not in own]
        slowest = min(filter(None, backlogs), default=None)
        if slowest is None:
            return set()
        lead = max(MINUTE, min((life for _, life in self._lives), default=0) // 2)
        return {s.partition for s in sources if s.event_time and s.event_time > slowest + lead}

    def _to_next_close(self, reports: Iterable[ProgressReport], now: int) -> int:
        """Taking event time to have run on since each fetch, which aiokafka makes a round ahead."""
        heard = [(r.progress, now - (r.drained_at or now)) for r in reports if r.delivered and r.progress]
        ends = (min(heard), max(heard)) if heard else ()
        left = ((life - time) % batch - age for time, age in ends for batch, life in self._lives)
        return min(left, default=MINUTE)
