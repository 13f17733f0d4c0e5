"""What each steering action does to an experiment."""

from orts_worker.deciding.actions import (
    Conclude,
    Disable,
    Enable,
    Exclude,
    Include,
    Pause,
    Reset,
    Resume,
    SteeringAction,
    check_arm,
)
from orts_worker.deciding.ledger import Ledger
from orts_worker.deciding.state import DeciderState
from orts_worker.deciding.steps import RestartRules
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.times import DAY, format_time

# Hours can be excluded in advance, but any further from the present than this is a wrong year.
_FURTHEST = 300 * DAY


def carry_out(
    action: SteeringAction, key: str, state: DeciderState, ledger: Ledger, now: int, latest_exposure: int
) -> str:
    """Apply an action, and say what was done. A refusal raises `InvalidInput` and changes nothing."""
    steering, arms = state.steering, ledger.definition.arms
    match action:
        case Reset(None):
            state.live, state.retiring, state.previewing, steering.dropped = [], {}, False, []
            ledger.clear(keep_time=not state.upstream)
            done = "reset"
        case Reset(str(arm)):
            check_arm(key, arm, arms)
            steering.restore([arm])
            ledger.forget(arm, mute_until=latest_exposure)
            state.preview_is_stale = True
            done = f"reset {arm}"
        case Disable(arm):
            check_arm(key, arm, arms)
            steering.disable(arm, arms)
            done = f"disabled {arm}"
        case Enable(arm):
            check_arm(key, arm, arms)
            if arm in steering.disabled and ledger.guarded:
                ledger.pardon(arm, latest_exposure)
                state.preview_is_stale = True
            steering.enable(arm)
            ledger.goal.take(RestartRules())
            done = f"enabled {arm}"
        case Exclude(arm=excluded):
            if excluded is not None and excluded not in state.retiring:
                check_arm(key, excluded, arms)
            ledger.goal.check_reach(action)
            aligned_from = None if state.upstream else state.aligned_from
            _check_covers_a_batch(action, ledger, aligned_from, now, latest_exposure)
            ledger.set_excluded(action, True)
            state.preview_is_stale = True
            done = f"excluded {action} ({len(ledger.goal.covered_by(action)):,} closed so far)"
        case Include(exclusion):
            ledger.goal.check_reach(exclusion)
            if exclusion not in ledger.goal.exclusions:
                in_force = "; ".join(map(str, ledger.goal.exclusions)) or "none"
                raise InvalidInput(f"there is no such exclusion to take back (in force: {in_force})")
            ledger.set_excluded(exclusion, False)
            state.preview_is_stale = True
            done = f"took back the exclusion of {exclusion}"
        case Pause():
            if steering.winner is not None:
                raise InvalidInput(f"{key} is concluded; resume it first")
            steering.pause(state.live, state.shares, state.segments)
            done = "paused"
        case Resume():
            steering.resume()
            ledger.goal.take(RestartRules())
            done = "resumed"
        case Conclude(winner):
            check_arm(key, winner, arms)
            steering.conclude(winner)
            done = f"concluded with the winner {winner}"
    return done


def _check_covers_a_batch(
    exclusion: Exclude, ledger: Ledger, aligned_from: int | None, now: int, latest_exposure: int
) -> None:
    """Refuse an exclusion that can cover no batch, so that a mistyped time is not taken for a repair."""
    definition, journal = ledger.definition, ledger.goal
    starts, ends = definition.enrolment_us
    length = definition.batch_us
    # Old events may be being read, so the present is the earliest time that the experiment is known to be at.
    present = min([now, *(time for time in (latest_exposure, journal.closed_until) if time > 0)])
    earliest = max(journal.closed_until, starts - length + 1, present - definition.open_us - _FURTHEST)
    first = max(exclusion.start, earliest)
    # A batch that follows a cut starts off the grid.
    if aligned_from is not None and aligned_from <= first != journal.closed_until:
        first = -(-first // length) * length
    horizon = max(now, starts, journal.closed_until) + _FURTHEST
    if first < min(exclusion.end, ends, horizon) or journal.covered_by(exclusion):
        return
    span = journal.span()
    closed = f"closed batches start from {format_time(span[0])} to {format_time(span[1])}" if span else ""
    raise InvalidInput(
        f"nothing would be excluded: there are none of {exclusion}. A batch of {definition.batch} is covered "
        f"if its start is; {closed or 'none has closed yet'}, and it is now {format_time(now)}"
    )
