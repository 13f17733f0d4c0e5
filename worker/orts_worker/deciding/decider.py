"""One experiment's decisions: tallies and actions go in, and allocations come out."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter

import msgspec
from msgspec.structs import replace

from orts_worker.counting.batch_tallies import BatchTallies
from orts_worker.counting.parts import Parts, Stored, under, within
from orts_worker.counting.schedule import NEVER
from orts_worker.deciding import automatic
from orts_worker.deciding.actions import SteeringAction
from orts_worker.deciding.batch import Batch
from orts_worker.deciding.carrying_out import carry_out
from orts_worker.deciding.learner import Learner
from orts_worker.deciding.ledger import Ledger
from orts_worker.deciding.message import allocation_of
from orts_worker.deciding.segments.rows import Routes, widened
from orts_worker.deciding.served import Timeline
from orts_worker.deciding.state import DeciderState
from orts_worker.deciding.steps import Learn
from orts_worker.messages.changes import describe_changes
from orts_worker.messages.definitions import Definition
from orts_worker.messages.goals import GOAL
from orts_worker.messages.limits import MAX_ARM_SLOTS
from orts_worker.messages.outputs import Allocation, Change, ClosedBatch
from orts_worker.messages.shares import can_take_all
from orts_worker.messages.times import to_datetime

_HISTORY_KEPT = 50
_LEAST_TIMELINE = 256


class Decider:
    """Turns an experiment's tallies, and what people command, into its shares and figures.

    It lives as long as the experiment, and `parts` holds all of it but the definition. After any call that
    changes it, call `preview` if `state.preview_is_stale`, and then `decide`. Others only read `state`.
    With `steers` off, as in a replay, nobody serves the shares and open batches are not previewed.
    """

    def __init__(self, key: str, definition: Definition, stored: Stored, *, steers: bool) -> None:
        self.key = key
        self.state = msgspec.msgpack.decode(stored["state"], type=DeciderState) if stored else DeciderState()
        self._steers = steers
        self._timeline = Timeline(within("timeline", stored))
        # The same for the shares by segment. It stays empty until there are some.
        self._routes = Timeline(within("routes", stored))
        self._ledger = Ledger(definition, stored)
        self._learnt_parts: Parts | None = None

    @property
    def definition(self) -> Definition:
        return self._ledger.definition

    @property
    def next_transition(self) -> int:
        """When the status changes of itself."""
        (starts, ends), decided_at = self.definition.enrolment_us, self.state.decided_at
        return starts if starts > decided_at else ends if ends > decided_at else NEVER

    def parts(self) -> Parts:
        # Checkpoints are far more frequent than anything that changes these.
        if self._learnt_parts is None:
            self._learnt_parts = under("timeline", self._timeline.parts()) | self._ledger.parts()
            if self._routes:
                self._learnt_parts |= under("routes", self._routes.parts())
        return {"state": msgspec.msgpack.encode(self.state), **self._learnt_parts}

    def note(self, what: str, now: int, by: str | None = None, reason: str | None = None) -> None:
        """Add an entry to the experiment's history."""
        change = Change(to_datetime(now), what, by, reason)
        self.state.history = [*self.state.history[1 - _HISTORY_KEPT :], change]
        self.state.unpublished.append(change)

    def take_history(self) -> list[Change]:
        """The entries of the history since the last call."""
        changes, self.state.unpublished = self.state.unpublished, []
        return changes

    def redefine(
        self, definition: Definition, now: int, by: str | None = None, reason: str | None = None
    ) -> list[str]:
        """Take new settings, and note what changed. Returns the arms that were purged to make room."""
        old, state = self.definition, self.state
        self.note("; ".join(describe_changes(old, definition)), now, by, reason)
        removed = state.retiring | dict.fromkeys(old.arms, now)
        declared = set(definition.arms)
        state.retiring = {arm: time for arm, time in removed.items() if arm not in declared}
        # Arms are purged by event time, so they pile up if it stands still.
        excess = list(state.retiring)[: max(0, len(declared) + len(state.retiring) - MAX_ARM_SLOTS)]
        if excess:
            self.purge(excess)
            self.note(f"forgot {len(excess):,} removed arms early, to stay within {MAX_ARM_SLOTS:,}", now)
        if definition.batch_us != old.batch_us:
            state.aligned_from = max(state.aligned_from, now + old.batch_us + definition.batch_us)
        self._ledger.redefine(definition)
        state.steering.restore(automatic.promised_arms(self._ledger))
        state.live, state.preview_is_stale = [], True
        self._update_live_arms(now)
        return excess

    def learn(
        self, batches: Sequence[BatchTallies], now: int, *, upstream: bool = False
    ) -> list[ClosedBatch]:
        """Take closed and amended batches, and return one audit message for each start that has changed.

        Batches that were counted `upstream` may come in any order, from any time, and with any arms.
        """
        self._learnt_parts = None
        self.state.upstream |= upstream
        amended: defaultdict[str, dict[int, Learn]] = defaultdict(dict)
        closed: dict[tuple[int, str], Learn] = {}
        for tallies in batches:
            if tallies.metric in self.definition.measured:
                step = self._learn_step(tallies, now, upstream)
                if tallies.amended and (tallies.start, tallies.metric) not in closed:
                    amended[tallies.metric][tallies.start] = step
                else:
                    closed[tallies.start, tallies.metric] = step
        outcomes, changed = Counter(self.state.outcomes), set[int]()
        of_goal = dict(amended.get(GOAL, {}))
        for metric, steps in amended.items():
            changed.update(self._ledger.amend(metric, steps, outcomes))
            self.state.preview_is_stale = True
        if amended:
            self._review_guards(now)
            self._apply_guards_and_rules(now)
        # Guards have a say in a batch's verdict, and its goal in what they compare, so acting waits for all.
        for start, keys in groupby(sorted(key for key in closed if closed[key].batch.arms), itemgetter(0)):
            for _, metric in keys:
                self._ledger.journal(metric).take(step := closed[start, metric])
                if metric == GOAL:
                    of_goal[start] = step
                    outcomes[step.outcome] += 1
            changed.add(start)
            if automatic.has_a_say(self.state.steering, self._ledger):
                self._review_guards(now)
                self._apply_guards_and_rules(now)
        self.state.outcomes = dict(sorted((+outcomes).items()))
        self.state.last_start = max([self.state.last_start, *of_goal])
        found = (of_goal.get(start) or self._ledger.goal.find(start) for start in sorted(changed))
        return [self._ledger.audit(self.key, step) for step in found if step]

    def mark_closed(self, until: int, metric: str = GOAL) -> None:
        """Note that all of a metric's batches before `until` have closed, the empty ones too."""
        self._ledger.journal(metric).mark_closed(until)
        self._learnt_parts = None

    def preview(self, open_batches: Sequence[BatchTallies], now: int) -> bool:
        """Look at all the open batches whose periods are over, and say whether `decide` is called for."""
        state = self.state
        state.preview_is_stale = False
        if not self._steers:
            return False
        ledger = self._ledger
        by_metric: defaultdict[str, list[Batch]] = defaultdict(list)
        for tallies in open_batches:
            if tallies.arms:
                by_metric[tallies.metric].append(Batch(tallies.start, tallies.arms, None, tallies.cells))
        of_goal = ledger.screened(GOAL, by_metric[GOAL])
        previewing = bool(of_goal) or any(ledger.screened(name, by_metric[name]) for name in ledger.guarded)
        if not (previewing or state.previewing or automatic.under_review(state.steering, ledger)):
            return False
        ledger.goal.preview(of_goal)
        ledger.follow_outages(release=True)
        for name in ledger.guarded:
            ledger.metrics[name].preview(ledger.screened(name, by_metric[name]))
        for done in automatic.review_guards(state.steering, ledger, by_metric):
            self.note(done, now)
        state.previewing, self._learnt_parts = previewing, None
        return True

    def carry_out(self, action: SteeringAction, now: int, latest_exposure: int) -> str:
        """Return what was done, in words for `note`. A refusal raises `InvalidInput` and changes nothing."""
        self._learnt_parts = None
        done = carry_out(action, self.key, self.state, self._ledger, now, latest_exposure)
        self._review_guards(now)
        return done

    def due_for_purge(self, closed_until: int) -> list[str]:
        """The removed arms that no batch from `closed_until` on can have, but for stragglers."""
        # A unit that was given the arm just before its removal may see it throughout its window.
        stragglers = self.definition.window_us + self.definition.spread_us
        return [arm for arm, removed in self.state.retiring.items() if closed_until > removed + stragglers]

    def purge(self, arms: Sequence[str]) -> None:
        """Forget removed arms. One that is declared again is then new."""
        self.state.steering.restore(arms)
        for arm in arms:
            del self.state.retiring[arm]
            self._ledger.forget(arm)
            self.state.preview_is_stale |= bool(self._ledger.guarded)
            self._learnt_parts = None

    def decide(self, version: int, now: int) -> None:
        """Work out the shares after a change."""
        state, definition = self.state, self.definition
        self._update_live_arms(now)
        if self._ledger.guarded or definition.rules.act:
            # Open batches may have breached a guard, or lifted the doubt that held back a winner.
            self._apply_guards_and_rules(now)
        state.version, state.decided_at = version, now
        state.shares = state.steering.shares(definition, self._ledger.learner.shares())
        rows = self._ledger.learner.segment_shares() if state.steering.automatic else []
        state.segments = state.steering.segment_shares(definition, rows)
        if self._steers:
            keep_from = self._ledger.goal.closed_until - definition.lateness_us - definition.spread_us
            amendable = definition.lateness_us // definition.batch_us
            most = max(_LEAST_TIMELINE, 3 * (definition.open_us // definition.batch_us + amendable))
            self._timeline.record(now, state.shares, keep_from - definition.batch_us, most)
            if state.segments or self._routes:
                routes = Routes.of(state.segments, len(definition.attributes))
                self._routes.record(now, routes, keep_from - definition.batch_us, most)
        self._learnt_parts = None

    def allocation(self) -> Allocation:
        """The message as of the last decision, without `open` and `events`, which counting knows."""
        return allocation_of(self.key, self.state, self._ledger)

    @staticmethod
    def prepare_allocations(deciders: Iterable["Decider"]) -> None:
        """Do the part of `allocation` that is quicker for many experiments at once."""
        Learner.work_out_forecasts(
            each._ledger.learner for each in deciders if not each.state.steering.winner
        )

    def _learn_step(self, tallies: BatchTallies, now: int, upstream: bool) -> Learn:
        """A batch as its journal keeps it. One of the goal's also has the shares that were in force."""
        definition, start = self.definition, tallies.start
        batch = Batch(start, tallies.arms, None, tallies.cells)
        if tallies.metric == GOAL:
            earlier = self._ledger.goal.find(start) if tallies.amended else None
            # Nobody says when, between its start and now, an upstream batch was really counted.
            doubt_until = now if upstream else 0
            served = self._timeline.during(start, tallies.end, definition.spread_us, doubt_until)
            if served and self._routes:
                entries = self._routes.in_force(start - definition.spread_us, max(tallies.end, doubt_until))
                served = widened(served, [routes for _, routes in entries], tallies.cells)
            batch = replace(batch, served=earlier.batch.served if earlier else served)
        step = Learn(batch)
        if upstream:
            starts, ends = definition.enrolment_us
            # An arm that was purged must not come back.
            known = {*definition.arms, *self.state.retiring} if starts <= start < ends else set()
            step.ignored = [arm for arm in tallies.arms if arm not in known]
        return step

    def _update_live_arms(self, now: int) -> None:
        """Tell the learner which arms may get traffic, and resume if the winner is not among them."""
        state = self.state
        live = state.steering.live(self.definition.arms)
        if state.steering.dropped and not can_take_all(live, self.definition.share_limits):
            self.note("took back the dropped arms, since the others may not have all the traffic", now)
            state.steering.dropped = []
            live = state.steering.live(self.definition.arms)
        if live != state.live:
            state.live = live
            self._ledger.set_live(live)
            if live[0] in state.steering.disabled:
                self.note(f"{live[0]} gets the traffic though it is disabled, since every arm is", now)
        if state.steering.winner not in (None, *live):
            self.note(f"resumed, since the winner {state.steering.winner} may get no traffic", now)
            state.steering.winner = None
        self._learnt_parts = None

    @property
    def _sees_open_batches(self) -> bool:
        """Whether the statistics allow for the open batches. After a refit they do not, until a preview."""
        return not (self._steers and self.state.preview_is_stale)

    def _review_guards(self, now: int) -> None:
        """Review what the guards suspect. Where open batches bear on that, it is left to the next preview."""
        state, ledger = self.state, self._ledger
        if not automatic.under_review(state.steering, ledger):
            return
        state.preview_is_stale |= state.previewing or (self._steers and ledger.goal_lags)
        if not state.previewing:
            ledger.follow_outages(release=self._sees_open_batches)
            for done in automatic.review_guards(state.steering, ledger, None):
                self.note(done, now)

    def _apply_guards_and_rules(self, now: int) -> None:
        state, steering, ledger = self.state, self.state.steering, self._ledger
        if ledger.follow_outages(release=self._sees_open_batches):
            state.preview_is_stale |= state.previewing
        for done in automatic.enforce_guards(steering, ledger):
            self.note(done, now)
            self._update_live_arms(now)
        if self._sees_open_batches:
            automatic.renew_clearances(steering, ledger)
            for done in automatic.follow_rules(steering, ledger):
                self.note(done, now)
                self._update_live_arms(now)
