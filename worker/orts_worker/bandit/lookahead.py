"""A copy of a policy that has also learnt from open batches. It is made every period, so must be cheap."""

from collections.abc import Mapping, Sequence

from orts_worker.bandit.inputs import Batch
from orts_worker.bandit.policy import Policy
from orts_worker.bandit.ratio import RatioPolicy
from orts_worker.bandit.tally import Tally

# A joint fit costs little more than one batch's. It holds the effects still, so `auto` needs a few in turn.
AUTO_RUNS = 2


def look_ahead(
    policy: Policy, tallies: Sequence[Mapping[str, Tally]], values: bool
) -> tuple[Policy, list[bool]]:
    """The copy, and whether each batch was fitted. Without `values`, a conversion is the reward."""
    ahead = policy.copy()
    batches: Sequence[Batch] = (
        tallies if values else [{arm: cell[:2] for arm, cell in batch.items()} for batch in tallies]
    )
    # Under the flat prior, whether a batch has a fit depends on the batches before it.
    if not isinstance(ahead, RatioPolicy) or ahead.prior == "flat":
        return ahead, [ahead.update(batch) for batch in batches]
    runs, fitted = AUTO_RUNS if ahead.decay == "auto" else 1, []
    for number in range(runs):
        read = list(
            map(ahead._read, batches[number * len(batches) // runs : (number + 1) * len(batches) // runs])
        )
        fitted += [not isinstance(cells, str) for cells in read]
        if run := [cells for cells in read if not isinstance(cells, str)]:
            ahead._absorb(run)
    return ahead, fitted
