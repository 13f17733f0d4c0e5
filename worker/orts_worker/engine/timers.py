"""When each of a shard's experiments next needs attention, so that most records visit none of them."""

from heapq import heapify, heappop, heappush
from typing import NamedTuple

from orts_worker.counting.schedule import NEVER


class Deadlines(NamedTuple):
    """One experiment's next deadline on each of the shard's clocks."""

    # By the watermark: a batch closes or becomes final, and a period has been read in full.
    close: int = NEVER
    period_read: int = NEVER
    # By the fastest partition: a period is over.
    period_over: int = NEVER
    # By the log's time: the status changes, or counts or amendments are to be published.
    log_time: int = NEVER


class Timers:
    """Says which experiments are due.

    A heap of deadlines on one clock. It is not stored: each experiment says its own again after a load.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[int, str]] = []
        self._due_at: dict[str, int] = {}

    @property
    def earliest(self) -> int:
        while self._heap and self._due_at.get(self._heap[0][1]) != self._heap[0][0]:
            heappop(self._heap)
        return self._heap[0][0] if self._heap else NEVER

    def set(self, key: str, time: int) -> None:
        if time >= NEVER:
            self._due_at.pop(key, None)
        elif self._due_at.get(key) != time:
            self._due_at[key] = time
            heappush(self._heap, (time, key))
        # Deadlines that were moved stay in the heap until they come first, or until they outnumber the rest.
        if len(self._heap) > 2 * len(self._due_at) + 64:
            self._heap = [(time, key) for key, time in self._due_at.items()]
            heapify(self._heap)

    def pop(self, now: int | None) -> list[str]:
        """The keys whose deadlines have come, sorted. They have none until they are set again."""
        due = []
        while now is not None and self.earliest <= now:
            due.append(key := heappop(self._heap)[1])
            del self._due_at[key]
        return sorted(due)
