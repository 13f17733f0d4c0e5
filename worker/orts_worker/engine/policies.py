"""The policy that a definition asks for, and the yardstick that the checks measure with."""

from typing import Any

from orts_worker.bandit import BetaTS, DiscountedTS, FullTS, OddsRatioTS, Policy, SkipReason, ValueRatioTS
from orts_worker.bandit.checks.scales import LOG_MEAN, LOG_ODDS, Scale
from orts_worker.engine.batch import Batch
from orts_worker.messages.definitions import Definition


def new_policy(definition: Definition) -> Policy:
    policy: Policy
    match definition.policy:
        case "or-ts":
            policy = new_yardstick(definition)
        case "full-ts":
            policy = FullTS(prior=definition.prior, warm_start=definition.warm_start)
        case "beta-ts":
            policy = BetaTS(warm_start=definition.warm_start)
        case "discounted-ts":
            policy = DiscountedTS()
    policy.decay = definition.decay
    return policy


def new_yardstick(definition: Definition) -> Policy:
    """OR-TS. The other policies mistake a moving level for an effect, and the checks must not."""
    if definition.reward == "value":
        return ValueRatioTS(definition.decay, definition.prior)
    return OddsRatioTS(definition.decay, definition.prior, definition.warm_start)


def scale_of(definition: Definition) -> Scale:
    return LOG_MEAN if definition.reward == "value" else LOG_ODDS


def teach(policy: Policy, batch: Batch, definition: Definition) -> SkipReason | None:
    """Update a policy with the reward that the definition names."""
    cells: dict[str, Any] = batch.arms
    if definition.reward == "conversion":
        cells = {arm: tally[:2] for arm, tally in batch.arms.items()}
    policy.update(cells)
    return policy.last_skip


def informs(batch: Batch, definition: Definition) -> bool:
    """Whether the batch, once fitted, bears on the shares. OR-TS learns nothing from one arm alone."""
    return len(batch.arms) > 1 or definition.policy != "or-ts"
