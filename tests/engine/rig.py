"""A deployment of one shard with no servers: the decoder, the router, the shard log and a store in a dict."""

import io
import json
import math
from collections import defaultdict
from functools import partial
from itertools import count
from pathlib import Path

import msgspec
import numpy as np

from orts_worker.counting.coverage import OFFSET_BITS
from orts_worker.counting.watermark import IdleLimits, ProgressReport
from orts_worker.engine.checkpoints import Checkpointer
from orts_worker.engine.exports import Export, SourceTopic, export_blocks, read_export
from orts_worker.engine.head import Outbox
from orts_worker.engine.imports import split_import
from orts_worker.engine.log.links import with_links_merged
from orts_worker.engine.log.pieces import encode_in_pieces
from orts_worker.engine.log.records import (
    IMPORTING,
    Backfill,
    Chunk,
    Command,
    Declaration,
    Define,
    Import,
    Sync,
    decode_record,
)
from orts_worker.engine.router import ShardRouter
from orts_worker.messages.definitions import Definition
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.formats import decoders_for
from orts_worker.messages.times import DAY
from tests.plain import T0, conversion, exposure

_DECODER = decoders_for(str(Path(__file__).with_name("signed_in.yaml")), ["events"], None)["events"]
_LONG_AFTER = 2 * T0
_RIGS = count()


def definition(**fields):
    return msgspec.convert({"arms": ["A", "B"], "goal": "buy"} | fields, Definition)


def visitors(key, time, **arms):
    """Each arm's (units, buyers), all at one time."""
    events = []
    for arm, (units, buyers) in arms.items():
        events += [exposure(key, arm, f"{arm}{time}-{n}", time) for n in range(units)]
        events += [conversion("buy", f"{arm}{time}-{n}", time + 1) for n in range(buyers)]
    return events


def _decoded(values, router):
    events = _DECODER.decode(
        values, np.full(len(values), _LONG_AFTER), _LONG_AFTER * 1000, None, router.demand
    )
    assert not events.rejections
    return events


def load_export(data, name):
    return read_export(io.BytesIO(data), name)


def milliseconds(moment):
    return round(moment.timestamp() * 1000)


class Rig:
    """Times are in milliseconds. `now` is the wall clock, which only the test moves."""

    def __init__(self, partitions=None, now=T0, topic_id=None):
        self.now = now
        # Rigs that are given the same id must be sent the same records.
        self.topic_id = topic_id or f"topics{next(_RIGS)}"
        self.partitions = partitions or {"events": 1}
        self.log, self.stored, self.declared = [], {}, {}
        self.audit, self.rejected, self.published = [], [], defaultdict(list)
        self.checkpointer = Checkpointer({})
        self._router = ShardRouter(shards=1)
        self._records = defaultdict(list)
        self._replies = []
        self._epoch = 0

    @property
    def shard(self):
        return self.checkpointer.shard

    def append(self, record):
        for piece in encode_in_pieces(record, f"record{len(self.log)}"):
            self.fold(piece, self.now)

    def fold(self, data, time):
        self.log.append((data, time))
        self.shard.fold(decode_record(data), time * 1000)

    def checkpoint(self):
        """Store and publish, as a shard's owner does. Return the fields that were written."""
        outbox, self.shard.outbox = self.shard.outbox, Outbox()
        self.audit += outbox.batches
        self.rejected += outbox.rejected
        self._replies += outbox.replies
        for key, allocation in self.shard.take_allocations().items():
            self.published[key].append(json.loads(msgspec.json.encode(allocation)))
        changes = self.checkpointer.take_changes(len(self.log))
        self.stored = {name: data for name, data in (self.stored | changes).items() if data is not None}
        return changes

    def crash(self):
        """Go back to the last checkpoint, and fold the rest of the log again."""
        self.checkpointer = Checkpointer(self.stored)
        for data, time in self.log[self.checkpointer.offset :]:
            self.shard.fold(decode_record(data), time * 1000)

    def restart(self):
        self.checkpoint()
        self.crash()

    def apply(self, key, **fields):
        old, new = self.declared.get(key), definition(**fields)
        self.declare(key, old.changed_to(new, self.now * 1000) if old else Declaration(new, len(self.log)))

    def declare(self, key, declaration):
        self.declared[key] = declaration
        self._router.declare(key, declaration)
        self.append(Define(key, len(self.log), declaration))

    def command(self, key, action):
        self.append(Command("id", key, action))
        self.checkpoint()
        if (reply := self._replies.pop()).refused:
            raise InvalidInput(reply.text)
        return reply.text

    def export(self, key, *, names_topics=True):
        self.checkpoint()
        parts = Checkpointer(self.stored).shard.export(key)
        sources = [SourceTopic(topic, self.topic_id, []) for topic in self.partitions if names_topics]
        return b"".join(export_blocks(Export(key, self.declared[key], parts, sources=sources)))

    def import_(self, data, *, finish=True, awaits_backfill=False):
        export, born = load_export(data, "the export"), len(self.log)
        if existing := self.declared.get(export.experiment):
            born = existing.born
        whole = Import(len(self.log) - 1, born, export.parts, awaits_backfill)
        whole.end, whole.other_ids = export.compared_with(dict.fromkeys(self.partitions, self.topic_id))
        rows, action = split_import(export.experiment, whole, f"import{len(self.log)}")
        for record in rows:
            self.append(record)
        self.command(export.experiment, action)
        if finish:
            self.declare(export.experiment, msgspec.structs.replace(export.declaration, born=born))

    def finish_import(self, key):
        while self.command(key, Sync()) == IMPORTING:
            pass

    def send(self, messages, time=None):
        """Deliver messages on the first partition, which then says that event time is `time`."""
        source = next(iter(self.partitions)), 0
        self.deliver({source: messages}, {source: time})

    def advance(self, time):
        """Bring the wall clock and every partition to `time`."""
        self.now = max(self.now, time)
        sources = [(topic, n) for topic, size in self.partitions.items() for n in range(size)]
        self.deliver(dict.fromkeys(sources, ()), dict.fromkeys(sources, time))

    def deliver(self, messages, progress, again=0):
        """One chunk, by (topic, partition). Each partition first repeats its last `again` records."""
        chunk = Chunk(self.now * 1000, IdleLimits(DAY, DAY), self.partitions, [])
        values, places = defaultdict(list), defaultdict(list)
        for (topic, partition), new in messages.items():
            records = self._records[topic, partition]
            start = max(0, len(records) - again)
            records += [json.dumps(message).encode() for message in new]
            values[topic] += records[start:]
            places[topic] += [partition << OFFSET_BITS | offset for offset in range(start, len(records))]
            time = progress.get((topic, partition))
            report = ProgressReport(topic, partition, start, len(records), progress=time and time * 1000)
            epochs = ((len(records) - len(new), self._epoch),) if new else ()
            chunk.reports.append(msgspec.structs.replace(report, epochs=epochs))
        for topic, own in values.items():
            events = _decoded(own, self._router)
            routed = self._router.route(topic, events.placed(np.array(places[topic], np.int64).take))
            chunk.loads += routed.loads.values()
            self.rejected += routed.rejections
        [chunk.loads] = with_links_merged([chunk.loads])
        self.append(chunk)

    def change_leader(self, kept):
        """Begin a new leader epoch, in which each partition has only so many of its records."""
        self._epoch += 1
        for records in self._records.values():
            del records[kept:]

    def forget_records(self):
        """Empty the event topics, as if they were created anew."""
        self._records.clear()

    def backfill(self, key, run, records=None, start=0, source=None):
        """Read a partition again for one experiment: by default the first, and all of it."""
        (topic, partition), router = source or (next(iter(self.partitions)), 0), ShardRouter(shards=1)
        router.declare(key, self.declared[key])
        values, first = self._records[topic, partition][start:][:records], partition << OFFSET_BITS | start
        for at in range(0, len(values), 500):
            events = _decoded(values[at : at + 500], router).placed(partial(np.add, first + at))
            read = {topic: [first, first + min(at + 500, len(values))]}
            self.append(Backfill(key, run, list(router.route(topic, events).loads.values()), read))

    def allocation(self, key):
        self.checkpoint()
        return self.published[key][-1]

    def events(self, key):
        """The counters, with all that has been sent counted."""
        self.command(key, Sync())
        return self.shard.experiments[key].progress().events

    def latest(self, key):
        """The highest revision of each audit message, once all that is waiting has been published."""
        self.command(key, Sync())
        own = [batch for batch in self.audit if batch.experiment == key]
        revisions = defaultdict(list)
        for batch in own:
            revisions[batch.start].append(batch.revision)
        assert all(each == sorted(set(each)) for each in revisions.values())
        return {
            milliseconds(batch.start): batch for batch in own if batch.revision == revisions[batch.start][-1]
        }

    def batches(self, key, fields=("exposures", "conversions"), metric=None):
        """{start: {arm: those fields}}, in time order."""
        found = {
            start: batch.metrics.get(metric) if metric else batch.arms
            for start, batch in sorted(self.latest(key).items())
        }
        return {
            start: {arm: tuple(getattr(cell, field) for field in fields) for arm, cell in arms.items()}
            for start, arms in found.items()
            if arms
        }


def statistics(allocation):
    """An allocation without what depends on when it was decided and published."""
    return {k: v for k, v in allocation.items() if k not in ("version", "time", "history", "events", "open")}


def assert_valid(allocation, declared):
    shares = allocation["shares"]
    assert list(shares) == list(declared.arms)
    assert math.isclose(math.fsum(shares.values()), 1, abs_tol=1e-9)
    for arm, share in shares.items():
        if allocation["winner"] is not None:
            assert share == (arm == allocation["winner"])
        elif allocation["arms"][arm]["state"] == "live":
            assert declared.least_share - 1e-12 <= share <= 1
        else:
            assert share == 0
