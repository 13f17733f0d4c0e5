"""What a learner holds of the batches that are still open."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple, Self

from msgspec import Struct, field

from orts_worker.bandit import Policy
from orts_worker.bandit.checks.outages import Outages
from orts_worker.deciding.batch import Batch
from orts_worker.deciding.findings import Findings, SampleSize
from orts_worker.deciding.maturity import Maturity
from orts_worker.deciding.policies import informs, look_ahead
from orts_worker.messages.definitions import Definition


class Ahead(NamedTuple):
    """A copy of the policy that has also learnt from open batches, up to the one that starts at `newest`."""

    policy: Policy
    progress: SampleSize
    newest: int


class StallsAhead(Struct, array_like=True):
    """What the watches for broken arms say once they have also seen the open batches, up to `newest`."""

    stalled: list[str]
    newest: int
    outages: Outages = field(default_factory=Outages)


@dataclass
class Preview:
    """The provisional view that one look at the open batches gave. The next look replaces it.

    `ahead` is None where the open batches may not steer the shares, or teach nothing.
    """

    ahead: Ahead | None = None
    stalls: StallsAhead | None = None
    # The open batches as the policy was shown them. They are not stored.
    lessons: Sequence[Batch] = ()

    @classmethod
    def of(
        cls,
        batches: Sequence[Batch],
        definition: Definition,
        findings: Findings,
        maturity: Maturity,
        policy: Policy,
    ) -> Self:
        """Look at open batches, oldest first. Only `maturity` is changed."""
        maturity.watch(batches, definition.batch_us)
        levelled, unknown = maturity.levelled(batches, definition.batch_us, definition.policy != "or-ts")
        stalls, lessons = _watch_ahead(findings, definition, levelled, unknown)
        if not definition.provisional:
            return cls(None, stalls)
        policy, fitted = look_ahead(policy, lessons, definition)
        progress = findings.progress.copy()
        for batch in compress(lessons, fitted):
            progress.add(batch, informs(batch, definition))
        return cls(Ahead(policy, progress, batches[-1].start) if any(fitted) else None, stalls, lessons)

    def retire(self, closed: int, progress: SampleSize) -> None:
        """Drop each part once the closed batches, up to the one that starts at `closed`, know as much."""
        ahead = self.ahead
        if ahead and (closed >= ahead.newest or progress.conversions >= ahead.progress.conversions):
            self.ahead = None
        if self.stalls and closed >= self.stalls.newest:
            self.stalls = None

    def redefine(self, definition: Definition) -> None:
        if not definition.provisional:
            self.ahead = None
        if self.ahead:
            self.ahead.policy.decay = definition.effective_decay

    def forget(self, arm: str) -> None:
        if self.ahead:
            self.ahead.policy.drop(arm)
            self.ahead.progress.exposures.pop(arm, None)
        if self.stalls:
            self.stalls.stalled = [other for other in self.stalls.stalled if other != arm]
            self.stalls.outages.forget(arm)


def _watch_ahead(
    findings: Findings, definition: Definition, batches: Sequence[Batch], unknown: Collection[str]
) -> tuple[StallsAhead, list[Batch]]:
    """Run the watches on through open batches, and give what a policy may learn from them.

    An arm whose maturity is `unknown` is left out, and so keeps the uniform share.
    """
    ahead, screens, lessons = findings.for_watching(), definition.effective_decay == "auto", []
    for batch in batches:
        ahead.watch(batch, definition)
        lessons.append(leaving_out(batch, [*unknown, *ahead.stalls.set_aside] if screens else unknown))
    return StallsAhead(ahead.stalls.stalled, batches[-1].start, ahead.outages), lessons


def leaving_out(batch: Batch, arms: Collection[str]) -> Batch:
    """The batch without these arms, even if none is left."""
    return (batch.without(arms) or Batch(batch.start, {})) if arms else batch
