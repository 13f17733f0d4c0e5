"""Running a shard's experiments: counting the events that wait, keeping deadlines, and deciding."""

from collections.abc import Collection, Mapping

import msgspec

from orts_worker.counting import runs
from orts_worker.counting.batches import ExperimentBatches
from orts_worker.counting.coverage import Undeclared, offset_range, without
from orts_worker.counting.enrolment import Enrolment
from orts_worker.counting.join import Join
from orts_worker.counting.parts import Parts, Stored
from orts_worker.counting.rereading import add_backfill, add_catching_up
from orts_worker.counting.watermark import ProgressReport
from orts_worker.engine import format_1
from orts_worker.engine.amending import Audited
from orts_worker.engine.experiment import Experiment
from orts_worker.engine.experiment_state import State
from orts_worker.engine.head import EXPERIMENT, INBOX, JOIN, Head, Outbox, folder_of, of_kind
from orts_worker.engine.inbox import Inbox, as_events, by_topic, rows_in
from orts_worker.engine.log.records import Backfill, Declaration, Reposition
from orts_worker.engine.timers import Deadlines, Timers
from orts_worker.messages.times import MILLISECOND, MINUTE, SECOND
from orts_worker.turns import give_way

# Large enough to spread the cost of each call to numpy, small enough to keep a step short.
_INBOX_ROWS = 50_000
_INBOX_AGE = 2 * SECOND
# This long before a deadline in event time, ever fewer rows may wait, so that few are left when it comes.
# Any later, and counting them would hold up the events that pass it.
_DEADLINE_LEAD = range(130 * MILLISECOND, 2 * SECOND)
# From this long before a deadline, work that can wait does.
_QUIET_BEFORE_DEADLINE = 400 * MILLISECOND
_PREVIEW_INTERVAL_IN_CATCH_UP = MINUTE
# After a lull, one partition passes a period's end just before the rest, and a preview then is wasted.
_WAIT_FOR_SLOWER_PARTITIONS = 2 * SECOND
# Counts alone are published no more often than this, and less often on a shard with many experiments.
_REFRESH_INTERVALS = 5 * SECOND, MINUTE
_REFRESH_PER_EXPERIMENT = 200 * MILLISECOND
# In batches. Each takes under a millisecond.
_REFITS_IN_A_STEP = 500
# About how many rows must be rewritten, in all, for each that comes.
_REWRITES_PER_ROW = 12


class Scheduler:
    """Holds a shard's experiments and their join, and knows which of them a record has touched.

    Whoever changes an experiment gets it from `visit`. `fire_timers` then sets its timers, and marks
    it for the next publication and checkpoint, so nothing else need track changes.
    """

    def __init__(self, head: Head, folders: Mapping[str, Stored], steers: bool) -> None:
        self.head, self.steers = head, steers
        self.experiments: dict[str, Experiment] = {}
        self.inbox = Inbox(folders.get(INBOX, {}))
        self._timers = {clock: Timers() for clock in Deadlines._fields}
        self._visited: set[str] = set()
        # Experiments that the next checkpoint must write, and folders of format 1 that it must delete.
        self.unsaved: set[str] = set()
        self._obsolete: list[str] = []
        experiments = of_kind(EXPERIMENT, folders)
        if folders and JOIN not in folders:
            self.join, experiments = format_1.upgrade_shard(folders, head.now)
            self._obsolete, self.unsaved = list(folders), set(experiments)
        else:
            stored = {key: own["enrolment"] for key, own in experiments.items() if "enrolment" in own}
            enrolments = {key: msgspec.msgpack.decode(data, type=Enrolment) for key, data in stored.items()}
            self.join = Join(folders.get(JOIN, {}), enrolments)
        for key, own in experiments.items():
            self.experiments[key] = self.open(key, own)
            self._set_timers(key)

    @property
    def nears_a_deadline(self) -> bool:
        """Whether live events are about to close a batch or end a period, or have on some partitions."""
        watermark = self.head.watermark
        return not watermark.catching_up and self._deadline - (watermark.front or 0) < _QUIET_BEFORE_DEADLINE

    @property
    def _deadline(self) -> int:
        return min(self._timers["close"].earliest, self._timers["period_read"].earliest)

    def take_changes(self) -> dict[str, Parts]:
        folders: dict[str, Parts] = {name: {} for name in self._obsolete}
        folders |= {INBOX: self.inbox.parts(), JOIN: self.join.parts()}
        for key in self.unsaved:
            give_way()
            folders[folder_of(key)] = self.experiments[key].parts() if key in self.experiments else {}
        self.unsaved, self._obsolete = set(), []
        return folders

    def open(self, key: str, stored: Stored) -> Experiment:
        state = msgspec.msgpack.decode(stored["state"], type=State)
        return Experiment(key, state, self.join, stored, self.steers)

    def declare(self, key: str, declaration: Declaration) -> Experiment:
        """Start an experiment afresh, in place of any with its key."""
        if declaration.definition.input == "events":
            old = self.experiments[key].revisions.audited if key in self.experiments else None
            audited = old or self.head.audited.get(key, Audited())
            ExperimentBatches.declare(
                self.join, key, declaration.definition, self.head.watermark.time, audited.start
            )
        self.replace(key, Experiment(key, State(declaration), self.join, {}, self.steers))
        self.note_undeclared(key)
        return self.experiments[key]

    def redefine(self, key: str, declaration: Declaration) -> None:
        known = list(self.join.enrolments[key].arms.values()) if key in self.join.enrolments else []
        self.visit(key).redefine(declaration, self.head.watermark.time or 0, self.head.now)
        self.note_undeclared(key, known)

    def note_undeclared(self, key: str, known: Collection[str] = ()) -> None:
        """Note that an experiment's totals lack the exposures read so far, but for those of `known` arms."""
        arms = [arm for arm in self.experiments[key].definition.arms if arm not in known]
        if arms and key in self.join.enrolments and any((read := self.head.watermark.read()).values()):
            self.join.enrolments[key].coverage.undeclared.append(Undeclared(arms, self.head.now, read))

    def reposition(self, record: Reposition) -> None:
        """Go to other offsets in a topic. If they are lower, new records will take those between."""
        watermark = self.head.watermark
        before, cut = watermark.read(), list[int]()
        for partition, offset in sorted(record.offsets.items()):
            if offset < watermark.position(record.topic, partition):
                cut += offset_range(partition, offset)
        watermark.reposition(record.topic, record.offsets)
        # An import that is still catching up knows of offsets beyond those that the shard has read.
        if reused := {record.topic: [0]} if record.recreated else without(before, watermark.read()):
            self.count()
            for key, enrolment in self.join.enrolments.items():
                self.visit(key)
                enrolment.coverage.disinherit({record.topic: cut})
                enrolment.coverage.forget(reused)

    def forget_replaced(self, report: ProgressReport) -> None:
        """Hear of leader epochs, which show a truncation even among an export's records that are unread."""
        self.head.watermark.forget_replaced(report)
        for key in sorted(self.join.catching_up):
            coverage = self.join.enrolments[key].coverage
            if replaced := coverage.replaced(report.topic, report.partition, report.epochs):
                self.count()
                self.visit(key)
                coverage.disinherit(replaced)

    def visit(self, key: str) -> Experiment:
        """The one way to an experiment that is about to change."""
        give_way()
        self._visited.add(key)
        return self.experiments[key]

    def replace(self, key: str, new: Experiment | None) -> None:
        head = self.head
        if (old := self.experiments.pop(key, None)) and old.revisions.audited != Audited():
            head.audited[key] = old.revisions.audited
        if not (new and new.batches):
            self.join.remove(key)
        if new:
            self.experiments[key], new.undecided = new, True
            new.revisions.inherit(head.audited.pop(key, Audited()))
        self._visited.add(key)

    def count_if_due(self) -> None:
        head = self.head
        lead = self._deadline - (head.watermark.time or 0)
        part = lead / _DEADLINE_LEAD.stop if lead in _DEADLINE_LEAD else 1
        if self.inbox.rows >= part * _INBOX_ROWS or head.now >= head.counted_at + _INBOX_AGE:
            self.count()

    def count(self) -> None:
        """Count the waiting events. This comes before anything that reads tallies or changes what is late."""
        if self.inbox.rows:
            self.head.counted_at = self.head.now
            self.head.untidied += self.inbox.rows
            if self.join.catching_up:
                for topic, events in by_topic(self.inbox.take()):
                    add_catching_up(self.join, topic, events)
                self.unsaved |= self.join.catching_up
            else:
                self.join.add(as_events(self.inbox.take()))
        self._tell_of_new_counts()

    def count_backfill(self, record: Backfill) -> None:
        for topic, events in by_topic(record.loads):
            add_backfill(self.join, record.experiment, topic, events)
        self.join.enrolments[record.experiment].coverage.fill(record.read)
        self.head.untidied += sum(map(rows_in, record.loads))

    def _tell_of_new_counts(self) -> None:
        for key in self.join.take_noticed():
            self.experiments[key].counts_changed(self.head.now)
            self._timers["log_time"].set(key, self.experiments[key].log_deadline)
            self.unsaved.add(key)

    def fire_timers(self, outbox: Outbox) -> bool:
        """Do what has fallen due, and decide where anything has changed. Say whether a period ended."""
        head, watermark, timers = self.head, self.head.watermark, self._timers
        self._reschedule()
        closing, period_ends = timers["close"].pop(watermark.time), self._take_period_ends()
        if closing or period_ends:
            self.count()
            self._prefetch(closing, period_ends)
            for key in closing:
                self.visit(key).close(watermark.time or 0, head.now)
            for key in period_ends:
                experiment = self.visit(key)
                experiment.end_period(watermark.periods(experiment.definition.batch_us), head.now)
        if due := timers["log_time"].pop(head.now):
            self.count()
            # Amendments wait for a record that ends no period, and a long queue of them for several.
            allowed = 0 if closing or period_ends else _REFITS_IN_A_STEP
            for key in due:
                allowed -= self.visit(key).fire_log_timers(head.now, may_refit=allowed > 0)
        self._fill_outbox(outbox)
        if timers["period_over"].earliest > (watermark.front or 0):
            head.outrun_at = None
        elif head.outrun_at is None:
            head.outrun_at = head.now
        return bool(closing or period_ends)

    def _take_period_ends(self) -> list[str]:
        """The experiments whose open batches are due for a preview."""
        head, watermark = self.head, self.head.watermark
        head.previewed_at = head.previewed_at or head.now
        # In a catch-up a preview is out of date at once, so it is made only now and then.
        if watermark.catching_up and head.now - head.previewed_at < _PREVIEW_INTERVAL_IN_CATCH_UP:
            return []
        head.previewed_at = head.now
        period_ends = set(self._timers["period_read"].pop(watermark.time))
        if head.outrun_at is not None and head.now >= head.outrun_at + _WAIT_FOR_SLOWER_PARTITIONS:
            period_ends.update(self._timers["period_over"].pop(watermark.front))
        return sorted(period_ends)

    def tidy(self, period_ended: bool, *, may_age: bool) -> None:
        """Take a step in keeping the runs in order. A period's allocations go first, but not twice."""
        head = self.head
        head.tidy_deferred = period_ended and not head.tidy_deferred
        # A stuck partition can keep a deadline near for long.
        can_wait = head.untidied < runs.LARGEST_RUN and head.now < head.counted_at + _INBOX_AGE
        if not (head.tidy_deferred or (can_wait and self.nears_a_deadline)):
            rows = max(runs.LARGEST_RUN // 2, _REWRITES_PER_ROW * head.untidied)
            self.join.tidy(rows, may_age=may_age)
            head.untidied = 0

    def _fill_outbox(self, outbox: Outbox) -> None:
        """Give each changed experiment a new version, and queue its messages."""
        head = self.head
        visited = [self.experiments[key] for key in sorted(self._visited) if key in self.experiments]
        removed = self._visited - self.experiments.keys()
        if (changed := [each for each in visited if each.undecided or each.counts_due]) or removed:
            if any(each.batches for each in changed):
                self.count()
            open_counts = ExperimentBatches.open_counts(self.join, (each.key for each in changed))
            # Tied to the log's time, a version still grows after a rebuild or a removal.
            head.version = max(head.version + 1, head.now // MILLISECOND)
            shortest, longest = _REFRESH_INTERVALS
            rest = min(max(shortest, _REFRESH_PER_EXPERIMENT * len(self.experiments)), longest)
            for experiment in changed:
                give_way()
                experiment.stamp(head.version, head.now, rest, open_counts.get(experiment.key, {}))
                outbox.batches += experiment.audit
                outbox.changes += [(experiment.key, c) for c in experiment.decider.take_history()]
                experiment.audit = []
            head.unannounced.update(removed, (each.key for each in changed))
        self._reschedule()
        self.unsaved |= self._visited
        self._visited = set()

    def _reschedule(self) -> None:
        self._tell_of_new_counts()
        for key in self._visited:
            self._set_timers(key)

    def _set_timers(self, key: str) -> None:
        deadlines = self.experiments[key].deadlines() if key in self.experiments else Deadlines()
        for timers, time in zip(self._timers.values(), deadlines, strict=True):
            timers.set(key, time)

    def _prefetch(self, closing: list[str], period_ends: list[str]) -> None:
        watermark, experiments = self.head.watermark, self.experiments
        until = {key: (watermark.time or 0) - experiments[key].definition.window_us for key in closing}
        until |= {key: watermark.front or 0 for key in period_ends if self.steers}
        ExperimentBatches.prefetch(
            self.join, [(own, t) for key, t in until.items() if (own := experiments[key].batches)]
        )
