"""The router and a shard in one object, for use with no servers."""

from collections.abc import Mapping

from orts_worker.counting.watermark import IdleLimits, ProgressReport
from orts_worker.deciding.actions import Close
from orts_worker.engine.log.records import Action, Chunk, Command, Declaration, Define, Load, Sync
from orts_worker.engine.router import ShardRouter
from orts_worker.engine.shard import Shard
from orts_worker.messages.definitions import Definition
from orts_worker.messages.demand import Demand
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.events import Events, Rejection
from orts_worker.messages.outputs import Allocation, ClosedBatch
from orts_worker.messages.times import DAY

_TOPIC = "events"
_LIMITS = IdleLimits(idle=DAY, outage=DAY)


class Runner:
    """Runs experiments with no servers, for `replay` and `simulate`.

    Events come from one partition, and the present is whatever `advance` last said.

    With `steers`, the events are taken to follow our shares, and open batches steer them.
    """

    def __init__(self, definitions: Mapping[str, Definition], *, steers: bool = False, now: int = 0) -> None:
        self.shard = Shard(steers=steers)
        self._router = ShardRouter(shards=1)
        self._allocations: dict[str, Allocation] = {}
        self._now = now
        self._position = 0
        self._revision = 0
        for key, definition in definitions.items():
            self.declare(key, definition)

    @property
    def allocations(self) -> dict[str, Allocation]:
        self._allocations |= {key: new for key, new in self.shard.take_allocations().items() if new}
        return self._allocations

    @property
    def batches(self) -> list[ClosedBatch]:
        """Every audit message so far. A batch that was amended is there once for each revision."""
        return self.shard.outbox.batches

    def shares(self, key: str) -> dict[str, float]:
        """Quicker than `allocations`, which works out every figure."""
        return self.shard.experiments[key].decider.state.shares

    @property
    def demand(self) -> Demand:
        return self._router.demand

    @property
    def distrusted(self) -> list[int]:
        return self.shard.distrusted

    def declare(self, key: str, definition: Definition) -> None:
        old = self.shard.experiments.get(key)
        declaration = old.declaration.changed_to(definition, self._now) if old else Declaration(definition, 0)
        self._revision += 1
        self._router.declare(key, declaration)
        self.shard.fold(Define(key, self._revision, declaration), self._now)

    def feed(self, events: Events) -> list[Rejection]:
        """Count events, and return those that were refused, by their `row`."""
        first = self._position
        kinds = (events.exposures, events.conversions, events.links)
        rows = [int(kind["row"].max()) for kind in kinds if len(kind)] + [
            counts.row for counts in events.counts
        ]
        routed = self._router.route(_TOPIC, events.placed(lambda row: row + first))
        self._fold(list(routed.loads.values()), first + max(rows, default=0) + 1, progress=None)
        refused, self.shard.outbox.rejected = self.shard.outbox.rejected, []
        causes = routed.rejections + [Rejection(record.offset, record.cause) for record in refused]
        return [Rejection(row - first, cause) for row, cause in causes]

    def advance(self, time: int) -> None:
        self._now = max(self._now, time)
        self._fold([], self._position, progress=time)

    def command(self, key: str, action: Action) -> str:
        self.shard.fold(Command("", key, action), self._now)
        reply = self.shard.outbox.replies.pop()
        if reply.refused:
            raise InvalidInput(reply.text)
        return reply.text

    def finish(self) -> None:
        """Close every open batch."""
        self.command("", Sync())
        for experiment in list(self.shard.experiments.values()):
            if experiment.batches:
                self._now = max(self._now, experiment.batches.latest_exposure)
                self.command(experiment.key, Close())

    def _fold(self, loads: list[Load], end: int, progress: int | None) -> None:
        progress_report = ProgressReport(_TOPIC, 0, self._position, end, progress=progress)
        self._position = end
        self.shard.fold(Chunk(self._now, _LIMITS, {_TOPIC: 1}, [progress_report], loads), self._now)
