"""When a shard next has something to do, with no event or command to prompt it."""

from typing import NamedTuple, Self

from orts_worker.batching.clock import Clock
from orts_worker.batching.schedule import NEVER
from orts_worker.engine.roster import Roster
from orts_worker.messages.times import MINUTE

_LONGEST_LAG_BEHIND_FRONT = 5 * MINUTE


class Agenda(NamedTuple):
    # In event time.
    close: int
    # For each batch length in use, the least that any experiment has previewed.
    previewed_until: dict[int, int]
    # In the log's time.
    transition: int

    @classmethod
    def of(cls, roster: Roster) -> Self:
        previewed: dict[int, int] = {}
        for experiment in roster.joined():
            batch = experiment.definition.batch_us
            previewed[batch] = min(previewed.get(batch, NEVER), experiment.state.previewed_until)
        return cls(
            close=min((e.join.schedule.next_due for e in roster.joined()), default=NEVER),
            previewed_until=previewed,
            transition=min((e.next_transition for e in roster.experiments.values()), default=NEVER),
        )

    def preview_is_due(self, clock: Clock) -> bool:
        return any(finished_until(batch, clock) > until for batch, until in self.previewed_until.items())


def finished_until(batch: int, clock: Clock) -> int:
    """The end of the last whole period. The fastest partition says so when a silent one holds time back."""
    time = max(clock.time or 0, (clock.front or 0) - min(batch // 2, _LONGEST_LAG_BEHIND_FRONT))
    return time // batch * batch
