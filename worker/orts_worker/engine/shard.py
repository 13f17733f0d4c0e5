"""A shard's state is a fold over its partition of the shard log."""

from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from orts_worker.counting.parts import Parts, Stored, under
from orts_worker.counting.transfer import export_counting
from orts_worker.deciding.actions import Close, Disable, Enable, Reset
from orts_worker.engine.experiment import Experiment
from orts_worker.engine.head import HEAD, PIECES, Head, Outbox, Reply
from orts_worker.engine.imports import Imports
from orts_worker.engine.inbox import source_of
from orts_worker.engine.log.pieces import Assembly
from orts_worker.engine.log.records import (
    IMPORTING,
    Backfill,
    Backfilled,
    Chunk,
    Command,
    Define,
    Import,
    ImportedRows,
    Piece,
    Record,
    Reposition,
    Sync,
)
from orts_worker.engine.scheduler import Scheduler
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.events import UpstreamBatch
from orts_worker.messages.outputs import Allocation, Rejected
from orts_worker.messages.times import to_datetime


class Shard:
    """Folds the records of one partition of the shard log into its experiments.

    Records go in by `fold`, which is the only thing that changes them. Messages wait in `outbox` and
    `take_allocations`, and state in `take_changes`. The same records always give the same state and the same
    messages, wherever checkpoints and restarts fall. A gap in a source's records raises `Gap`.
    """

    def __init__(self, folders: dict[str, Stored] | None = None, *, steers: bool = True) -> None:
        folders = folders or {}
        self.head = Head.load(folders.get(HEAD, {}))
        self.outbox = Outbox()
        self._scheduler = Scheduler(self.head, folders, steers)
        self.experiments: Mapping[str, Experiment] = self._scheduler.experiments
        self._owing_history = [key for key, own in self.experiments.items() if own.decider.state.unpublished]
        self._pieces = Assembly(folders.get(PIECES, {}))
        self._imports = Imports(self._scheduler, folders)

    @property
    def distrusted(self) -> list[int]:
        """The hashes of the ids that are too widely linked to be a person's."""
        identities = self._scheduler.join.units.identities
        return sorted({each for identity in identities for each in identity.own_distrusted.tolist()})

    @property
    def unsaved_experiments(self) -> int:
        return len(self._scheduler.unsaved)

    @property
    def nears_a_deadline(self) -> bool:
        return self._scheduler.nears_a_deadline

    def fold(self, record: Record, timestamp: int) -> None:
        """Apply one record, fire the timers that are due, and carry out the commands that are ready.

        `timestamp` is the record's time in the log, which is the only present that a shard knows.
        """
        head = self.head
        head.now = max(head.now, timestamp)
        # What an upgrade left unpublished must go out even if this record removes its experiment.
        while self._owing_history:
            decider = self._scheduler.visit(key := self._owing_history.pop()).decider
            self.outbox.changes += [(key, change) for change in decider.take_history()]
        match record:
            case Piece():
                if whole := self._pieces.add(record, head.now):
                    self.fold(whole, timestamp)
            case Define():
                self._fold_define(record)
            case Command():
                head.waiting.append(replace(record, called=head.now))
            case Reposition():
                self._scheduler.reposition(record)
                self._cancel(head.waiting, "the event topics lost what it was waiting for")
            case Chunk():
                self._fold_chunk(record)
            case Backfill():
                self._fold_backfill(record)
            case ImportedRows():
                self._imports.receive(record)
        self._imports.drop_needless()
        if isinstance(record, Chunk):
            self._imports.step_if_rested()
            self._imports.end_catch_ups()
        period_ended = self._scheduler.fire_timers(self.outbox)
        if isinstance(record, Chunk | Backfill):
            self._scheduler.tidy(period_ended, may_age=not self._imports.counting)
        for command in [command for command in head.waiting if self._is_ready(command)]:
            head.waiting.remove(command)
            self._answer(command)
            self._imports.drop_needless()
            self._scheduler.fire_timers(self.outbox)

    def take_allocations(self) -> dict[str, Allocation | None]:
        """The latest allocation of each experiment that changed, or None for one that was removed."""
        keys, self.head.unannounced = sorted(self.head.unannounced), set()
        found = Experiment.allocations([self.experiments[key] for key in keys if key in self.experiments])
        return dict.fromkeys(keys) | {allocation.experiment: allocation for allocation in found}

    def take_changes(self) -> dict[str, Parts]:
        """The parts of each folder that may have changed since the last call. A removed one has none."""
        self._pieces.expire(self.head.now)
        own = {HEAD: self.head.parts(), PIECES: self._pieces.parts()}
        return self._scheduler.take_changes() | self._imports.take_changes() | own

    def export(self, key: str) -> Parts:
        """An experiment's whole state. Call this on a private copy, since it counts the waiting events."""
        self._scheduler.count()
        self._imports.finish(key)
        experiment, join, head = self.experiments[key], self._scheduler.join, self.head
        counting = export_counting(join, key, head.watermark, head.now) if experiment.batches else {}
        return under("experiment", experiment.parts()) | counting

    def _fold_define(self, record: Define) -> None:
        key, declaration, head = record.experiment, record.declaration, self.head
        if record.revision <= head.revisions.get(key, -1):
            return
        head.revisions[key] = record.revision
        self._scheduler.count()
        if declaration is None:
            self._cancel([c for c in head.waiting if c.experiment == key], "the experiment was removed")
            self._scheduler.replace(key, None)
        elif key not in self.experiments or not declaration.continues(self.experiments[key].declaration):
            experiment = self._scheduler.declare(key, declaration)
            experiment.decider.note("declared", head.now, declaration.by, declaration.reason)
        elif self.experiments[key].definition != declaration.definition:
            self._imports.finish(key)
            self._scheduler.redefine(key, declaration)

    def _fold_chunk(self, chunk: Chunk) -> None:
        """Put the chunk's new events in the inbox, and move the watermark by its progress reports."""
        head = self.head
        for progress in chunk.reports:
            if progress.epochs:
                self._scheduler.forget_replaced(progress)
        counts = self._scheduler.inbox.add(chunk, head.watermark)
        # Workers' clocks differ, so their times are put on the log's.
        progress_reports = [each.later_by(head.now - chunk.time) for each in chunk.reports]
        head.watermark.observe(chunk.partitions, progress_reports, head.now, chunk.limits)
        for topic, message in counts:
            self._fold_counts(topic, message)
        self._scheduler.count_if_due()

    def _fold_backfill(self, record: Backfill) -> None:
        if record.experiment not in self.experiments:
            return
        self._scheduler.count()
        experiment = self._scheduler.visit(record.experiment)
        experiment.hold_for_backfill(record.run, self.head.now)
        if experiment.batches:
            self._scheduler.count_backfill(record)
        else:
            messages = [message for load in record.loads for message in load.counts]
            experiment.take_counts(messages, self.head.now, backfill=True)

    def _fold_counts(self, topic: str, counts: UpstreamBatch) -> None:
        """Pass on one message of `input: counts`, or reject it."""
        if counts.experiment not in self.experiments or self.experiments[counts.experiment].batches:
            return
        try:
            self._scheduler.visit(counts.experiment).take_counts([counts], self.head.now)
        except InvalidInput as refusal:
            partition, offset = source_of(counts.row)
            message = {"type": "counts", "experiment": counts.experiment, "time": to_datetime(counts.time)}
            record = msgspec.json.encode(message | {"arms": counts.arms}).decode()
            self.outbox.rejected.append(
                Rejected(topic=topic, partition=partition, offset=offset, cause=str(refusal), record=record)
            )

    def _is_ready(self, command: Command) -> bool:
        """Whether the events that a command waits for have come. Most, such as `disable`, wait for none."""
        position = self.head.watermark.position
        return all(position(topic, partition) >= end for topic, partition, end in command.after)

    def _cancel(self, commands: list[Command], why: str) -> None:
        """Refuse commands that are waiting, which could otherwise take effect at a time that nobody chose."""
        self.outbox.replies += [Reply(c.id, f"nothing was done: {why}", refused=True) for c in commands]
        self.head.waiting = [command for command in self.head.waiting if command not in commands]

    def _answer(self, command: Command) -> None:
        try:
            reply = Reply(command.id, self._carry_out(command))
        except InvalidInput as refusal:
            reply = Reply(command.id, str(refusal), refused=True)
        self.outbox.replies.append(reply)

    def _carry_out(self, command: Command) -> str:
        """Return the text of the reply. A refusal raises `InvalidInput`."""
        key, action, now = command.experiment, command.action, self.head.now
        self._scheduler.count()
        if isinstance(action, Sync):
            if key not in self.experiments:
                return "done"
            self._imports.step(key)
            experiment = self._scheduler.visit(key)
            experiment.sync(now)
            return IMPORTING if experiment.state.importing else "done"
        if isinstance(action, Import):
            self._imports.begin(key, action)
            done = "imported"
        elif key not in self.experiments:
            raise InvalidInput(f"there is no experiment {key!r}")
        elif isinstance(action, Close) and self.experiments[key].state.importing:
            raise InvalidInput(f"{key} is still being imported; close it once that has ended")
        elif isinstance(action, Backfilled):
            self._imports.finish(key)
            done = self._scheduler.visit(key).end_backfill(action, now)
        else:
            done = self._scheduler.visit(key).carry_out(action, command.called, now)
            if isinstance(action, Disable | Enable):
                self._imports.note(key, action)
            elif action == Reset():
                self._scheduler.note_undeclared(key)
        self.experiments[key].decider.note(done, now, command.by, command.reason)
        return done
