"""Putting an experiment's allocation message together."""

from orts_worker.deciding import automatic
from orts_worker.deciding.ledger import Ledger
from orts_worker.deciding.state import DeciderState
from orts_worker.messages.outputs import Allocation, ArmFigures, ShareRange
from orts_worker.messages.shares import limits_among
from orts_worker.messages.times import parse_duration, to_datetime


def allocation_of(key: str, state: DeciderState, ledger: Ledger) -> Allocation:
    """Join the last decision to the settings and to the statistics of the goal and the metrics."""
    definition, learner, steering = ledger.definition, ledger.learner, state.steering
    allocation = Allocation(
        experiment=key,
        version=state.version,
        time=to_datetime(state.decided_at),
        status=steering.status(definition, state.decided_at),
        shares=state.shares,
        segments=state.segments,
        metrics=automatic.metric_figures(steering, ledger),
        provisional=steering.automatic and learner.provisional,
        winner=steering.winner,
        policy=definition.policy,
        reward=definition.reward,
        better=definition.better,
        input=definition.input,
        window=max((metric.window or "0" for metric in definition.measured.values()), key=parse_duration),
        attributes=definition.attributes,
        description=definition.description,
        owner=definition.owner,
        history=state.history,
    )
    learner.describe(allocation)
    allocation.advice = automatic.guarded_advice(allocation.advice, steering, ledger)
    if steering.winner is None:
        limits = limits_among(state.live, definition.share_limits, definition.arms[0])
        allocation.limits = {arm: ShareRange(*ends) for arm, ends in limits.items()}
    live = set(state.live)
    for arm in (arm for arm in (*definition.arms, *state.retiring) if arm not in live):
        figures = allocation.arms.setdefault(arm, ArmFigures())
        removed, disabled = arm in state.retiring, arm in steering.disabled
        figures.state = "removed" if removed else "disabled" if disabled else "dropped"
    return allocation
