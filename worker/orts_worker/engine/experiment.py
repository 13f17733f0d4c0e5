"""One experiment: it passes tallies from its counting to its deciding, and knows when to."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from orts_worker.counting.batch_tallies import BatchTallies
from orts_worker.counting.batches import ExperimentBatches
from orts_worker.counting.join import Join
from orts_worker.counting.parts import Parts, Stored, under, within
from orts_worker.counting.schedule import GOAL_NUMBER, NEVER
from orts_worker.counting.watermark import Periods, Watermark
from orts_worker.deciding.actions import Close, Reset, UserAction
from orts_worker.deciding.decider import Decider
from orts_worker.engine.amending import Gathering, Revisions
from orts_worker.engine.counted import Counted
from orts_worker.engine.experiment_state import ExperimentProgress, PublishedCounts, State
from orts_worker.engine.log.records import Backfilled, Declaration
from orts_worker.engine.timers import Deadlines
from orts_worker.messages.definitions import Definition
from orts_worker.messages.events import UpstreamBatch
from orts_worker.messages.goals import GOAL
from orts_worker.messages.outputs import Allocation, ArmCounts, ClosedBatch, EventCounts
from orts_worker.messages.phrases import counted
from orts_worker.messages.times import MINUTE, format_time, from_datetime, to_datetime
from orts_worker.turns import give_way

# A backfill that has sent nothing for this long is taken to have died.
_BACKFILL_HOLD = 5 * MINUTE
# More would outgrow the processor's cache.
_DESCRIBED_AT_ONCE = 16


class Experiment:
    """Hands one experiment's batches to its decider when they are due, and holds what is to be published.

    It lives from its declaration to its removal. Only its shard changes it, and then calls `stamp`. Audit
    messages wait in `audit`. With `steers` off, as in a replay, open batches are left alone.
    """

    def __init__(self, key: str, state: State, join: Join, stored: Stored, steers: bool) -> None:
        self.key, self.state = key, state
        self.decider = Decider(key, self.definition, within("decider", stored), steers=steers)
        self.batches = ExperimentBatches(join, key) if self.definition.input == "events" else None
        self.revisions = Revisions()
        if "revisions" in stored:
            self.revisions = msgspec.msgpack.decode(stored["revisions"], type=Revisions)
        self.audit: list[ClosedBatch] = []
        # Whether the shares and figures must be worked out again, or only the counts be published.
        self.undecided = self.counts_due = False
        self._join, self._steers = join, steers
        self._counted = Counted(within("counted", stored))
        self._decided: Allocation | None = None

    @property
    def declaration(self) -> Declaration:
        return self.state.declaration

    @property
    def definition(self) -> Definition:
        return self.state.declaration.definition

    def parts(self) -> Parts:
        own = {"state": self.state, "revisions": self.revisions}
        parts: Parts = {name: msgspec.msgpack.encode(part) for name, part in own.items()}
        if self.batches:
            parts["enrolment"] = msgspec.msgpack.encode(self.batches.enrolment)
        else:
            parts |= under("counted", self._counted.parts())
        return parts | under("decider", self.decider.parts())

    def deadlines(self) -> Deadlines:
        state, batch = self.state, self.definition.batch_us
        if not self.batches:
            return Deadlines(log_time=self.log_deadline)
        closes = [] if self.state.incomplete else [self.batches.next_close]
        closes += [] if self.state.amendments_paused else [self.batches.next_final]
        return Deadlines(
            close=min(closes, default=NEVER),
            period_read=(state.previewed.read // batch + 1) * batch,
            period_over=Watermark.front_ending((state.previewed.over // batch + 1) * batch, batch),
            log_time=self.log_deadline,
        )

    @property
    def log_deadline(self) -> int:
        return min(self.decider.next_transition, self.state.refresh_at, self.state.amendments_due)

    def progress(self) -> ExperimentProgress:
        decided, attributes = self.decider.state, list(self.definition.attributes)
        cells = self.batches.enrolment.cells if self.batches else self._counted.cells
        pooled = [attributes[place] for place in cells.pooled()]
        progress = ExperimentProgress(
            self._events(), decided.outcomes, decided.last_start, pooled_attributes=pooled
        )
        if not self.batches:
            return progress
        schedule, latest = self.batches.enrolment.schedule, self.batches.latest_exposure
        return progress._replace(
            latest_exposure=latest if latest >= 0 else None,
            closed_until=schedule.closed[GOAL_NUMBER],
            final_until=schedule.final[GOAL_NUMBER],
            next_due=self.batches.oldest_due,
            awaits_backfill=self.state.awaits_backfill,
            amendments=self.state.amendments,
        )

    @staticmethod
    def allocations(experiments: Sequence["Experiment"]) -> Iterator[Allocation]:
        """Each one's `allocation`, worked out in groups."""
        for start in range(0, len(experiments), _DESCRIBED_AT_ONCE):
            group = experiments[start : start + _DESCRIBED_AT_ONCE]
            Decider.prepare_allocations(each.decider for each in group if not each._decided)
            yield from map(Experiment.allocation, group)

    def allocation(self) -> Allocation:
        give_way()
        published = self.state.published
        self._decided = self._decided or self.decider.allocation()
        return replace(
            self._decided,
            version=published.version,
            time=to_datetime(published.time),
            open=published.open,
            events=published.events,
            awaits_backfill=self.state.awaits_backfill,
        )

    def redefine(self, declaration: Declaration, event_time: int, now: int) -> None:
        self.state.declaration, self.undecided = declaration, True
        purged = self.decider.redefine(self.definition, now, declaration.by, declaration.reason)
        if self.batches:
            self.batches.purge(purged)
            self.batches.redefine(self.definition, event_time)

    def counts_changed(self, now: int) -> None:
        """Hear that new events have changed the counts."""
        state = self.state
        if self.batches:
            state.gathering.notice(self.batches.enrolment.late_changes, now)
            if self._steers:
                state.refresh_at = max(now, state.quiet_until)

    def close(self, event_time: int, now: int) -> None:
        """Close the batches that are due, and make final those that are past `lateness`."""
        assert self.batches
        closed = [] if self.state.incomplete else self.batches.close(event_time)
        self._learn(closed + ([] if self.state.amendments_paused else self.batches.finalise(event_time)), now)

    def end_period(self, periods: Periods, now: int) -> None:
        """A period has ended: look at the open batches. Amendments follow once its allocation is out."""
        state = self.state
        if periods.read > state.previewed.read:
            state.gathering.turn(now)
        state.previewed = periods
        self._preview(now)

    def fire_log_timers(self, now: int, may_refit: bool) -> int:
        """Do what the log's time has made due, and return how many batches were fitted again."""
        state, refitted = self.state, 0
        if state.held_until is not None and state.held_until <= now:
            state.held_until = None
        if may_refit and state.gathering.due_at(self.definition.batch_us) <= now:
            refitted = self.amend(now)
        self.undecided |= self.decider.next_transition <= now
        self.counts_due |= state.refresh_at <= now
        return refitted

    def sync(self, now: int) -> None:
        """Publish whatever is waiting for its time."""
        self.amend(now)
        self.counts_due |= self.state.refresh_at < NEVER

    def amend(self, now: int) -> int:
        if not self.batches or self.state.gathering.first_at is None or self.state.amendments_paused:
            return 0
        length = self.batches.refit_length
        self.state.gathering.spend(now, length)
        self._learn(self.batches.take_amended(), now)
        return length

    def take_counts(self, messages: Sequence[UpstreamBatch], now: int, *, backfill: bool = False) -> None:
        """A message that contradicts an earlier one raises, unless a backfill has met it again."""
        batches, as_sent = self._counted.take(messages, self.definition, lenient=backfill)
        if not batches:
            return
        latest = self.decider.state.last_start
        batches = [replace(each, amended=backfill and each.start < latest) for each in batches]
        for closed in self.decider.learn(batches, now, upstream=True):
            # A batch that is put before others can change their outcomes, and they are then audited again.
            if (start := from_datetime(closed.start)) not in as_sent:
                self.revisions.issued.setdefault(start, 0)
            closed.arms = as_sent.get(start, closed.arms)
            self._audit(closed)
        self.revisions.forget_first_revisions()
        self.decider.purge(self.decider.due_for_purge(max(each.start for each in batches)))

    def end_import(self, now: int) -> None:
        self.state.importing, self.undecided = False, True
        self.counts_changed(now)
        self._preview(now)

    def hold_for_backfill(self, run: str, now: int) -> None:
        if self.batches:
            if run != self.state.backfill:
                self.batches.begin_backfill()
            self.state.backfill, self.state.held_until = run, now + _BACKFILL_HOLD

    def end_backfill(self, backfill: Backfilled, now: int) -> str:
        state, since = self.state, backfill.since
        done = f"backfilled from {format_time(since) if since else 'the start'}"
        state.held_until = state.missing_from = None
        state.awaits_backfill, self.undecided = False, True
        if not self.batches:
            return done
        self.batches.extend_metrics(max(since, backfill.whole_from))
        self.counts_changed(now)
        self.amend(now)
        self._preview(now)
        if (final := self.batches.enrolment.schedule.final[GOAL_NUMBER]) > since:
            done += f", but the batches before {format_time(final)} are final: `lateness` reaches no further"
        return done

    def carry_out(self, action: UserAction, called: int, now: int) -> str:
        """Return what was done, in words. A refusal raises and changes nothing."""
        if isinstance(action, Close):
            batches = self.batches.cut(called, now) if self.batches else []
            self._learn(batches, now)
            self._preview(now)
            closed = sum(each.metric == GOAL and not each.amended for each in batches)
            done = f"closed {counted(closed, 'open batch', 'open batches')}"
        else:
            done = self.decider.carry_out(action, now, self.batches.latest_exposure if self.batches else -1)
        if action == Reset():
            self._counted, self.state.gathering, self.state.importing = Counted({}), Gathering(), False
            self.revisions = Revisions(inherited=self.revisions.audited)
            if self.batches:
                self.batches.restart(self.definition.arms)
        self.undecided = True
        return done

    def stamp(self, version: int, now: int, rest: int, open_counts: dict[str, ArmCounts]) -> None:
        """Give the allocation a new version. Counts alone will call for no other for `rest` after this."""
        state = self.state
        if self.undecided:
            if self.decider.state.preview_is_stale:
                self._preview(now)
            self._mark_closed()
            self.decider.decide(version, now)
            self._decided = None
        events = self._events()
        # The first events of an experiment are shown at once.
        state.quiet_until = now + rest * (events != EventCounts())
        open_counts = state.published.open if state.importing else open_counts
        state.published, state.refresh_at = PublishedCounts(version, now, open_counts, events), NEVER
        self.undecided = self.counts_due = False

    def _events(self) -> EventCounts:
        if self.state.importing:
            return self.state.published.events
        return self._join.counters.read(self.batches.enrolment.number) if self.batches else EventCounts()

    def _learn(self, batches: list[BatchTallies], now: int) -> None:
        if not self.batches:
            return
        if batches:
            self.state.amendments += sum(each.amended and each.metric == GOAL for each in batches)
            for closed in self.decider.learn([each.ordered(self.definition.arms) for each in batches], now):
                self._audit(closed)
            self.undecided = True
        self._mark_closed()
        schedule = self.batches.enrolment.schedule
        self.revisions.forget_before(schedule.horizon)
        if due := self.decider.due_for_purge(min(schedule.closed.values())):
            held = {arm for batch in self.batches.open() for arm in batch.arms}
            if arms := [arm for arm in due if arm not in held]:
                self.batches.purge(arms)
                self.decider.purge(arms)
                self.undecided = True

    def _mark_closed(self) -> None:
        if self.batches:
            enrolment = self.batches.enrolment
            for name, (number, _) in enrolment.metrics.items():
                self.decider.mark_closed(enrolment.schedule.closed[number], name)

    def _audit(self, closed: ClosedBatch) -> None:
        self.revisions.issue(closed)
        self.audit.append(closed)
        self.undecided = True

    def _preview(self, now: int) -> None:
        if self.state.importing:
            return
        over = self.batches.open(self.state.previewed.over) if self.batches and self._steers else []
        self.undecided |= self.decider.preview(over, now)
