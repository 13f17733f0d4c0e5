"""Applies the guards and the drop and stop rules to an experiment's steering, with no command from anyone.

The generators change `steering` as they are iterated, and yield each change in words for the history.
"""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from orts_worker.deciding.batch import Batch
from orts_worker.deciding.guard import Clearance, Judgement, is_reviewed, recorded
from orts_worker.deciding.ledger import Ledger
from orts_worker.deciding.review import Review
from orts_worker.deciding.steering import Steering
from orts_worker.messages.goals import GOAL
from orts_worker.messages.outputs import Advice, MetricFigures
from orts_worker.messages.phrases import listed
from orts_worker.messages.shares import can_take_all, percent
from orts_worker.messages.times import END_OF_TIME, to_datetime


def has_a_say(steering: Steering, ledger: Ledger) -> bool:
    """Whether anything here can apply. Most experiments have no metrics, and rules that only advise."""
    return bool(ledger.metrics or ledger.definition.rules.act or steering.reviews or steering.clearances)


def under_review(steering: Steering, ledger: Ledger) -> bool:
    """Whether `review_guards` has anything to do."""
    kept = any(each.arms or {*each.beyond} - {*steering.disabled} for each in steering.reviews.values())
    return kept or any(_due_for_review(name, steering, ledger) for name in ledger.guarded)


def review_guards(
    steering: Steering, ledger: Ledger, open_batches: Mapping[str, Sequence[Batch]] | None
) -> Iterator[str]:
    """Set each suspicion against the arm's conversions, and say which arms are held or let go.

    Without `open_batches`, by metric, a metric's batch counts only once the goal's has closed too.
    """
    definition, reviews = ledger.definition, {}
    until, batches = (ledger.goal.closed_until, {}) if open_batches is None else (END_OF_TIME, open_batches)
    for name, learner in ledger.guarded.items():
        guard, old = learner.guard, _last_review(name, steering, ledger)
        if not (old and guard and guard.spans):
            continue
        new = Review(old.terms)
        if arms := _due_for_review(name, steering, ledger):
            own = ledger.screened(name, batches.get(name, ()))
            spans = recorded(guard.spans, own, guard.terms.reference, guard.pardoned)
            goal = ledger.goal_spans(min(spans.starts, default=END_OF_TIME), batches.get(GOAL, ()))
            new = old.renewed(arms, learner.standing, spans, goal, len(definition.arms), until)
            if guard.terms.reference in ledger.learner.stalled_arms:
                new.excuse_held()
        new.beyond += [arm for arm in old.beyond if arm in steering.disabled]
        if new.arms or new.beyond:
            reviews[name] = new
        for arm in sorted({*new.held} - {*old.held}):
            yield f"the guard on {name} held back {arm}: it may be {_excess(name, ledger)}"
        for arm in sorted({*old.held} - {*new.held, *new.beyond, *steering.disabled}):
            yield f"the guard on {name} let go of {arm}"
        # Only when it is first shown, so that someone who has seen the breach may still conclude.
        if steering.winner in {*new.shown} - {*old.shown}:
            yield f"resumed, since the winner {steering.winner} is {_excess(name, ledger)} on {name}"
            steering.winner = None
    steering.reviews = reviews


def enforce_guards(steering: Steering, ledger: Ledger) -> Iterator[str]:
    """Disable each arm that has breached a guard, even while paused or concluded, and say so."""
    arms = ledger.definition.arms
    for name in ledger.guarded:
        for arm in _judgement(name, steering, ledger).beyond:
            # The last enabled arm must keep the traffic.
            if arm in arms and steering.can_disable(arm, arms):
                steering.breach(arm, name)
                yield f"the guard on {name} disabled {arm}: it is {_excess(name, ledger)}"
    # A breach that is only held cannot win either, so the arms that it may have beaten come back.
    shown = {arm for review in steering.reviews.values() for arm in review.shown}
    if shown.difference(steering.dropped) and (back := [arm for arm in steering.dropped if arm not in shown]):
        steering.restore(back)
        yield f"took back {', '.join(back)}, since a guard holds an arm that may have beaten them"


def renew_clearances(steering: Steering, ledger: Ledger) -> None:
    """Update which arms each guard has found to be within its margin. Only those may win."""
    steering.clearances = {
        name: steering.clearances.get(name, Clearance(guard.terms)).after(
            guard.terms, _judgement(name, steering, ledger)
        )
        for name, learner in ledger.guarded.items()
        if (guard := learner.guard)
    }


def follow_rules(steering: Steering, ledger: Ledger) -> Iterator[str]:
    """Act on the advice, where the definition says so and nobody has taken over, and say what was done."""
    definition = ledger.definition
    if not definition.rules.act or not steering.automatic:
        return
    advice = guarded_advice(ledger.learner.advice, steering, ledger)
    spared = {*steering.dropped, *promised_arms(ledger)}
    if advice.winner is not None and advice.winner not in steering.disabled:
        steering.conclude(advice.winner)
        yield f"the stop rule concluded with the winner {advice.winner}"
        return
    beaten = [arm for arm in advice.drop if arm not in spared]
    left = set(steering.live(definition.arms)).difference(beaten)
    # The last arms that can take what the others may not have must stay.
    while beaten and not can_take_all(left, definition.share_limits):
        left.add(beaten.pop(0))
    if beaten:
        steering.dropped += beaten
        yield f"the drop rule dropped {', '.join(beaten)}"


def promised_arms(ledger: Ledger) -> list[str]:
    """The arms that are promised a least share, which the drop rule may not take away."""
    return [arm for arm, (least, _) in ledger.definition.share_limits.items() if least]


def guarded_advice(advice: Advice, steering: Steering, ledger: Ledger) -> Advice:
    """The advice, without a winner that a guard has not cleared, or drops that a held arm may have caused."""
    definition, winner = ledger.definition, advice.winner
    reference = definition.arms[0]
    if steering.held.difference(steering.dropped):
        advice = replace(advice, drop=[])
    if winner in (None, reference):
        return advice
    if breaches := [name for name, review in steering.reviews.items() if winner in review.shown]:
        withheld = f"{winner} leads, but is beyond the margin on {listed(breaches, 5, str)}"
        return Advice(drop=advice.drop, withheld=withheld)
    doubts = [
        f"{name} ({percent(definition.metrics[name].guard or 0)})"
        for name in ledger.guarded
        if winner not in steering.cleared(name)
    ]
    if not doubts:
        return advice
    withheld = (
        f"{winner} leads, but is not yet known to be within the margin on {listed(doubts, 5, str)}; "
        f"waiting for more of that to be counted in {winner} and {reference}"
    )
    return Advice(drop=advice.drop, withheld=withheld)


def metric_figures(steering: Steering, ledger: Ledger) -> dict[str, MetricFigures]:
    """Each metric's entry in the allocation: its rates and lifts, and what its guard makes of each arm."""
    definition, figures = ledger.definition, {}
    rivals = [arm for arm in steering.live(definition.arms) if arm != definition.arms[0]]
    for name, journal in ledger.metrics.items():
        metric, learner = definition.measured[name], journal.model
        review = steering.reviews.get(name)
        held, shown, excused = (review.held, review.shown, review.excused) if review else ([], [], [])
        breached = {*_judgement(name, steering, ledger).beyond, *shown}
        breached.update(arm for arm, guard in steering.breached.items() if guard == name)
        decided = {*breached, *steering.cleared(name)}
        figures[name] = MetricFigures(
            reward=metric.reward,
            better=metric.better,
            window=metric.window or definition.window,
            guard=metric.guard,
            breached=[arm for arm in definition.arms if arm in breached],
            held=[arm for arm in definition.arms if arm in shown or (arm in held and arm in rivals)],
            excused=[arm for arm in rivals if arm in excused],
            in_doubt=[arm for arm in rivals if arm not in decided] if learner.guard else [],
            batches=learner.batches,
            last=None if learner.last is None else to_datetime(learner.last),
            arms=learner.arm_figures(definition.arms),
        )
    return figures


def _last_review(name: str, steering: Steering, ledger: Ledger) -> Review | None:
    """A guard's last review. It is a blank one under new terms, and None if the guard gets no reviews."""
    guard = ledger.metrics[name].model.guard
    if not (guard and is_reviewed(name, ledger.definition)):
        return None
    last = steering.reviews.get(name)
    return last if last and last.terms == guard.terms else Review(guard.terms)


def _due_for_review(name: str, steering: Steering, ledger: Ledger) -> list[str]:
    review, enabled = (
        _last_review(name, steering, ledger),
        set(ledger.definition.arms) - set(steering.disabled),
    )
    return review.due(ledger.metrics[name].model.standing, enabled) if review else []


def _judgement(name: str, steering: Steering, ledger: Ledger) -> Judgement:
    """What a guard finds, as corrected by its review."""
    review, standing = _last_review(name, steering, ledger), ledger.metrics[name].model.standing
    return review.over(standing) if review else standing


def _excess(name: str, ledger: Ledger) -> str:
    metric, reference = ledger.definition.metrics[name], ledger.definition.arms[0]
    side = "above" if metric.better == "lower" else "below"
    return f"more than {percent(metric.guard or 0)} {side} {reference}"
