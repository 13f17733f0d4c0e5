"""What people and rules have decided about an experiment's traffic, over and above the statistics."""

from collections.abc import Mapping, Sequence

from msgspec import Struct, field

from orts_worker.bandit.allocation import Ranking
from orts_worker.deciding.guard import Clearance
from orts_worker.deciding.review import Review
from orts_worker.messages.definitions import Definition
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.outputs import Status
from orts_worker.messages.segments import SegmentShares
from orts_worker.messages.shares import limits_among

_UNCHANGED = 1e-12


class Steering(Struct):
    """Overrides the learnt shares for disabled, dropped and held arms, a pause and a winner."""

    # This outlives an arm's removal, so that declaring it again does not enable it.
    disabled: list[str] = []
    # By the drop rule.
    dropped: list[str] = []
    # The arms that a guard disabled, each with that guard's metric.
    breached: dict[str, str] = {}
    # By the metric of each guard.
    clearances: dict[str, Clearance] = {}
    reviews: dict[str, Review] = {}
    # The shares as they were at `pause`, or None if it is not paused.
    paused_shares: dict[str, float] | None = field(default=None, name="paused_at")
    paused_segments: list[SegmentShares] = []
    winner: str | None = None

    @property
    def automatic(self) -> bool:
        """Whether the statistics set the shares."""
        return self.winner is None and self.paused_shares is None

    @property
    def held(self) -> set[str]:
        """The arms that a guard holds to an even share."""
        return {arm for review in self.reviews.values() for arm in review.held}

    def live(self, arms: Sequence[str]) -> list[str]:
        """The arms that may get traffic. There is always one."""
        disabled, dropped = set(self.disabled), set(self.dropped)
        enabled = [arm for arm in arms if arm not in disabled]
        return [arm for arm in enabled if arm not in dropped] or enabled or [arms[0]]

    def cleared(self, metric: str) -> list[str]:
        """The arms that this metric's guard has found to be within its margin."""
        return self.clearances[metric].arms if metric in self.clearances else []

    def status(self, definition: Definition, now: int) -> Status:
        starts, ends = definition.enrolment_us
        if self.winner is not None:
            return "concluded"
        if self.paused_shares is not None:
            return "paused"
        return "scheduled" if now < starts else "running" if now < ends else "ended"

    def shares(self, definition: Definition, learnt: Mapping[str, float]) -> dict[str, float]:
        """Every declared arm's share, given those that the learner would give the live ones."""
        if self.winner is not None:
            learnt = {self.winner: 1.0}
        elif self.paused_shares is not None:
            learnt = _while_paused(self.paused_shares, list(learnt), definition)
        return self._final(learnt, definition)

    def segment_shares(self, definition: Definition, learnt: Sequence[SegmentShares]) -> list[SegmentShares]:
        """The same for the segments that have shares of their own."""
        if self.winner is not None or not definition.per_segment:
            return []
        if self.paused_shares is not None:
            live = self.live(definition.arms)
            learnt = [
                SegmentShares(row.when, _while_paused(row.shares, live, definition))
                for row in self.paused_segments
            ]
        return [SegmentShares(row.when, self._final(row.shares, definition)) for row in learnt]

    def pause(
        self, live: Sequence[str], shares: Mapping[str, float], segments: Sequence[SegmentShares]
    ) -> None:
        self.paused_shares = {arm: shares[arm] for arm in live}
        self.paused_segments = [
            SegmentShares(row.when, {arm: row.shares[arm] for arm in live}) for row in segments
        ]

    def resume(self) -> None:
        self.paused_shares, self.paused_segments, self.winner = None, [], None

    def can_disable(self, arm: str, arms: Sequence[str]) -> bool:
        """Whether the arm is enabled, and is not the last that is."""
        return arm not in self.disabled and not set(arms) <= {arm, *self.disabled}

    def disable(self, arm: str, arms: Sequence[str]) -> None:
        if self.can_disable(arm, arms):
            self.disabled.append(arm)
        elif arm not in self.disabled:
            raise InvalidInput(f"{arm!r} is the last enabled arm; enable another first")

    def breach(self, arm: str, metric: str) -> None:
        """Disable an arm for a guard. Dropped arms come back, since it may be the one that beat them."""
        self.disabled.append(arm)
        self.breached[arm] = metric
        if arm not in self.dropped:
            self.dropped = []

    def enable(self, arm: str) -> None:
        self.disabled = [other for other in self.disabled if other != arm]
        self.breached.pop(arm, None)
        self.restore([arm])

    def restore(self, arms: Sequence[str]) -> None:
        """Undo the drop rule's verdict on these arms."""
        restored = set(arms)
        self.dropped = [arm for arm in self.dropped if arm not in restored]

    def conclude(self, winner: str) -> None:
        if winner in self.disabled:
            raise InvalidInput(f"{winner!r} is disabled; enable it first")
        self.enable(winner)
        self.winner = winner

    def _final(self, shares: Mapping[str, float], definition: Definition) -> dict[str, float]:
        """Apply the guards' holds, and give 0 to every other declared arm."""
        if self.reviews and (held := self.held.intersection(shares)):
            shares = _with_holds(shares, held, definition)
        return {arm: shares.get(arm, 0.0) for arm in definition.arms}


def _with_holds(shares: Mapping[str, float], held: set[str], definition: Definition) -> Mapping[str, float]:
    """The shares with no held arm above an even split.

    The reference then gets just its even share too: enough to compare by, and no more in case it is broken.
    """
    reference = definition.arms[0]
    limits = dict(limits_among(list(shares), definition.share_limits, reference))
    even = Ranking(dict.fromkeys(shares), {}, None).allocate(limits=limits).shares
    if all(shares[arm] <= even[arm] + _UNCHANGED for arm in held):
        return shares
    limits |= {arm: (limits.get(arm, (0.0, 1.0))[0], even[arm]) for arm in held}
    if reference in shares:
        limits[reference] = even[reference], even[reference]
    return Ranking(dict(shares), {}, None).allocate(floor=definition.least_share, limits=limits).shares


def _while_paused(frozen: dict[str, float], live: list[str], definition: Definition) -> dict[str, float]:
    """Paused shares, over the arms that are live now. One that was not live then gets the uniform share."""
    limits = limits_among(live, definition.share_limits, definition.arms[0])
    ranking = Ranking({arm: frozen.get(arm) for arm in live}, {}, None)
    shares = ranking.allocate(floor=definition.least_share, limits=limits).shares
    # Shares that need no change stay the same to the last bit, so that no unit changes its arm.
    unchanged = frozen.keys() == shares.keys() and all(abs(shares[a] - frozen[a]) < _UNCHANGED for a in live)
    return frozen if unchanged else shares
