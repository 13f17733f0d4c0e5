"""Days of a large site's traffic, folded straight into shards, since Kafka would take far longer."""

import time
from dataclasses import dataclass, replace
from itertools import count, islice

import numpy as np

from orts_worker.counting.watermark import IdleLimits, ProgressReport
from orts_worker.engine.checkpoints import Checkpointer
from orts_worker.engine.head import Outbox
from orts_worker.engine.log.records import Chunk, Command, Define, Reposition, Sync, shard_of
from orts_worker.engine.router import ShardRouter
from orts_worker.messages.events import CONVERSION, EXPOSURE, LINK, Events
from orts_worker.messages.times import DAY, HOUR, MINUTE

SHARDS = 8
ARMS = ("a", "b", "c")
GOAL = "buy"
# With default settings, a batch is open for this long.
OPEN_HOURS = 26
CHUNK_ROWS = 250_000
SCATTER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Site:
    """Every visitor is new, and meets every experiment. All settings are the defaults."""

    title: str
    experiments: int
    # In the batches that are open, and in those that are past `lateness`.
    visitors: int
    remembered: int = 0
    conversions_per_visitor: float = 0.05
    # Whether each visitor is linked to another id, under which it converts.
    linked: bool = False
    one_shard: bool = True

    def scaled(self, scale):
        return replace(self, visitors=round(self.visitors * scale), remembered=round(self.remembered * scale))

    @property
    def definitions(self):
        keys = (f"experiment-{n}" for n in count())
        wanted = (key for key in keys if not self.one_shard or shard_of(key, SHARDS) == 0)
        return {key: {"arms": list(ARMS), "goal": GOAL} for key in islice(wanted, self.experiments)}


class History:
    """The shards of a site, as they stand at the whole hour `end`. `visitors` counts those so far."""

    def __init__(self, site, declarations, revision, topic, partitions, end):
        self.visitors = 0
        self.now = end - OPEN_HOURS * HOUR - 9 * DAY * bool(site.remembered)
        self.shards = {shard_of(key, SHARDS): Checkpointer({}) for key in declarations}
        self._site, self._topic, self._partitions = site, topic, partitions
        self._labels = [(key, arm) for key in declarations for arm in ARMS]
        self._router, self._rng = ShardRouter(SHARDS), np.random.default_rng(0)
        # Far from the offsets that the real topic will have.
        self._offset = 1 << 40
        for key, declaration in declarations.items():
            self._router.declare(key, declaration)
            self.shards[shard_of(key, SHARDS)].shard.fold(Define(key, revision, declaration), self.now)
        if site.remembered:
            for _ in range(100):
                self._visit(site.remembered // 100, MINUTE)
            self._pass(Events(), end - OPEN_HOURS * HOUR - self.now)
        for _ in range(OPEN_HOURS):
            self._visit(site.visitors // OPEN_HOURS, HOUR)

    def turn(self):
        """Let an hour pass, and return the CPU seconds from its end to its checkpoint."""
        self._visit(self._site.visitors // OPEN_HOURS, HOUR - MINUTE)
        self._pass(Events(), MINUTE // 2)
        self._checkpoint()
        began = time.process_time()
        self._pass(Events(), MINUTE // 2)
        self._checkpoint()
        return time.process_time() - began

    def finish(self):
        """Have the shards go on from the start of the real topic."""
        for checkpointer in self.shards.values():
            checkpointer.shard.fold(Command("", "", Sync()), self.now)
            checkpointer.shard.fold(
                Reposition(self._topic, dict.fromkeys(range(self._partitions), 0)), self.now
            )
            checkpointer.shard.outbox = Outbox()

    def _checkpoint(self):
        for checkpointer in self.shards.values():
            checkpointer.shard.take_allocations()
            for _ in checkpointer.changes(0):
                pass

    def _visit(self, visitors, duration):
        chunks = max(1, visitors * self._site.experiments // CHUNK_ROWS)
        for chunk in range(chunks):
            size, length = (visitors + chunk) // chunks, (duration + chunk) // chunks
            self._pass(self._events(size, length), length)

    def _events(self, size, duration):
        site, rng = self._site, self._rng
        units = np.arange(self.visitors + 1, self.visitors + size + 1, dtype=np.uint64) * SCATTER
        times = self.now + rng.integers(duration, size=size)
        self.visitors += size
        exposures = np.zeros(size * site.experiments, EXPOSURE)
        exposures["unit"], exposures["time"] = units.repeat(site.experiments), times.repeat(site.experiments)
        first_labels = np.tile(np.arange(site.experiments) * len(ARMS), size)
        exposures["label"] = first_labels + rng.integers(len(ARMS), size=len(exposures))
        links = np.zeros(size * site.linked, LINK)
        if site.linked:
            links["unit"], links["other"], links["time"] = units, ~units, times
        buyers = rng.integers(max(1, size), size=round(size * site.conversions_per_visitor))
        conversions = np.zeros(len(buyers), CONVERSION)
        conversions["unit"] = (~units if site.linked else units)[buyers]
        conversions["time"] = times[buyers] + rng.integers(MINUTE, size=len(buyers))
        return Events(exposures, self._labels, conversions, [(GOAL, "")], links)

    def _pass(self, events, duration):
        start = self._offset
        for rows in (events.exposures, events.conversions, events.links):
            rows["row"] = np.arange(self._offset, self._offset + len(rows))
            self._offset += len(rows)
        self.now += duration
        loads = self._router.route(self._topic, events).loads
        reports = [ProgressReport(self._topic, 0, start, self._offset, progress=self.now)]
        reports += [
            ProgressReport(self._topic, n, 0, 0, progress=self.now) for n in range(1, self._partitions)
        ]
        for number, checkpointer in self.shards.items():
            own = [loads[number]] if number in loads else []
            chunk = Chunk(self.now, IdleLimits(DAY, DAY), {self._topic: self._partitions}, reports, own)
            checkpointer.shard.fold(chunk, self.now)
