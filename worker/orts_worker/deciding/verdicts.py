"""What stands between a ranking and a verdict: the direct evidence that must agree, and the wait."""

import math
from collections.abc import Callable, Collection, Sequence
from statistics import NormalDist
from typing import NamedTuple

from orts_worker.bandit import DiscountedTS, Ranking
from orts_worker.bandit.checks.effects import Effects
from orts_worker.bandit.checks.forecast import MOST_ARMS, Outlook, Plan, batches_to_verdict
from orts_worker.bandit.checks.rules import Streaks
from orts_worker.bandit.shrinkage import scales_under
from orts_worker.deciding.findings import Findings
from orts_worker.deciding.models import Models
from orts_worker.messages.definitions import Definition
from orts_worker.messages.outputs import Advice, Forecast
from orts_worker.messages.phrases import listed
from orts_worker.messages.shares import limits_among
from orts_worker.messages.times import DAY, SECOND

# The part of a rule's own margin, in standard deviations, that two arms' own batches must show.
_AGREEMENT = 0.8
_NORMAL = NormalDist()
_NAMES_SHOWN = 5
# A forecast looks this far ahead, or as many batches, if they take longer.
_HORIZON, _HORIZON_BATCHES = 90 * DAY, 100
# `auto` allows for movements that have not shown, and so explores as if it were less aggressive by this much.
_WARINESS = 2.0


def judge(
    findings: Findings,
    definition: Definition,
    live: Sequence[str],
    rank: Callable[[], Ranking],
    models: Models,
) -> None:
    """Apply the rules to one more batch. A claim about two arms must also hold in their own batches."""
    rules = definition.rules
    ready = set(live) - findings.progress.cold(live, definition.warmup) - findings.outages.ongoing.keys()
    ranking = rank() if len(ready) > 1 else Ranking({}, {}, None)
    chances = {arm: p for arm, p in ranking.p_best.items() if p is not None and arm in ready}
    leader = ranking.leader
    if leader not in chances or (
        chances[leader] <= rules.stop_above and min(chances.values()) >= rules.drop_below
    ):
        findings.streaks.interrupt()
        return
    sign = 1 if definition.better == "lower" else -1
    contests = models.lifts.contests(leader, models.check_model.contrasts(leader))
    leads = {
        arm: sign * contests[arm].z if arm in contests else -math.inf for arm in chances if arm != leader
    }
    # The other policies' losses are on a log scale, where they are relative already.
    unit = 1.0
    if isinstance(policy := models.policy, DiscountedTS):
        unit = float(max(policy.belief(policy.compared(live))[0]))
    to_drop = -_AGREEMENT * _NORMAL.inv_cdf(rules.drop_below)
    to_stop = _AGREEMENT * _NORMAL.inv_cdf(rules.stop_above)
    findings.streaks.update(
        chances,
        {arm: loss for arm, loss in ranking.expected_loss.items() if loss is not None},
        drop_below=rules.drop_below,
        stop_above=rules.stop_above,
        max_loss=rules.max_loss * unit,
        may_stop=set(live) <= {*chances, *_shut_out(definition)},
        spared={arm for arm, lead in leads.items() if lead < to_drop},
        unproven=[arm for arm, lead in leads.items() if lead < to_stop],
    )


def advice(streaks: Streaks, hold: int, broken: Sequence[str]) -> Advice:
    """What the streaks come to while these live arms are broken."""
    drop = [] if streaks.leader in broken else [arm for arm in streaks.drop(hold) if arm not in broken]
    if broken:
        verb = "has" if len(broken) == 1 else "have"
        return Advice(drop=drop, withheld=f"{listed(broken, _NAMES_SHOWN, str)} {verb} stopped converting")
    if streaks.unproven:
        rivals = listed(streaks.unproven, _NAMES_SHOWN, str)
        why = f"the batches that compare {streaks.leader} with {rivals} do not show that it is better"
        return Advice(drop=drop, withheld=why)
    return Advice(drop=drop, winner=streaks.winner(hold))


def against_open_batches(advice: Advice, leader: str | None) -> Advice:
    """The advice, less what is contradicted by the arm that leads once the open batches are read too."""
    drop = [arm for arm in advice.drop if arm != leader]
    if advice.winner is None or leader in (None, advice.winner):
        return Advice(drop=drop, winner=advice.winner, withheld=advice.withheld)
    return Advice(
        drop=drop, withheld=f"{advice.winner} led, but the batches that are still open favour {leader}"
    )


class Prospect(NamedTuple):
    """What one experiment's forecast is made from. `chances` are those of the arms that can be ranked."""

    findings: Findings
    definition: Definition
    chances: dict[str, float]
    effects: Effects

    @classmethod
    def of(
        cls, findings: Findings, definition: Definition, ranking: Ranking, effects: Effects
    ) -> "Prospect | None":
        """None while an arm cannot be ranked."""
        chances = {arm: p for arm, p in ranking.p_best.items() if p is not None and arm in effects}
        needed = ranking.p_best.keys() - _shut_out(definition)
        if len(chances) < 2 or not needed <= chances.keys() or not findings.pace.information:
            return None
        return cls(findings, definition, chances, effects)


def forecasts(prospects: Sequence[Prospect]) -> list[Forecast]:
    """Each experiment's wait for a verdict. One call for many is far quicker than one for each."""
    passed = iter(
        batches_to_verdict([_outlook(each) for each in prospects if not each.findings.streaks.winning])
    )
    found = []
    for findings, definition, chances, _ in prospects:
        rules, length, horizon = definition.rules, definition.batch_us, _horizon(definition)
        waits: list[float]
        if findings.streaks.winning:
            left = rules.hold - findings.streaks.winning
            # A lead that slips under the rule starts its streak again.
            may_slip = 1 - max(chances.values()) >= (1 - rules.stop_above) / 4
            waits = [left, left, left + rules.hold * may_slip]
        else:
            warming = _batches_to_warm(findings, definition, chances)
            waits = [max(wait, warming) + rules.hold - 1 for wait in next(passed)]
        low, median, high = [
            math.ceil(wait) * length // SECOND if wait * length <= horizon else None for wait in waits
        ]
        found.append(
            Forecast(low=low, median=median, high=high, horizon=horizon // SECOND, too_close=median is None)
        )
    return found


def _horizon(definition: Definition) -> int:
    return max(_HORIZON, _HORIZON_BATCHES * definition.batch_us)


def _outlook(prospect: Prospect) -> Outlook:
    findings, definition, chances, effects = prospect
    arms = sorted(chances, key=chances.__getitem__, reverse=True)[:MOST_ARMS]
    mean, covariance = effects.moments(arms)
    aggressiveness, decay = definition.effective_aggressiveness, definition.effective_decay
    plan = Plan(
        aggressiveness / (_WARINESS if decay == "auto" else 1),
        definition.aim == "learn",
        0.0 if decay == "auto" else decay,
        scales_under(definition.prior),
        definition.rules.stop_above,
        _horizon(definition) / definition.batch_us,
    )
    traffic = sum(chances[arm] for arm in arms) if aggressiveness else len(arms) / len(chances)
    limits = limits_among(list(chances), definition.share_limits, definition.arms[0])
    ranges, floor = [limits.get(arm, (0.0, 1.0)) for arm in arms], definition.least_share
    return Outlook(
        plan,
        -mean if definition.better == "lower" else mean,
        covariance,
        traffic * findings.pace.information / max(findings.pace.elapsed / definition.batch_us, 1.0),
        [(min(max(floor, least), most), most) for least, most in ranges],
    )


def _shut_out(definition: Definition) -> set[str]:
    """The arms whose limit is no traffic at all. They can never warm up, so no verdict waits for them."""
    return {arm for arm, (_, most) in definition.share_limits.items() if not most}


def _batches_to_warm(findings: Findings, definition: Definition, ranked: Collection[str]) -> float:
    """How long the slowest of these arms needs to reach `warmup`, on what an even split gives it."""
    exposures, arms = findings.progress.exposures, set(ranked) - _shut_out(definition)
    if not (cold := findings.progress.cold(arms, definition.warmup)):
        return 0.0
    traffic = sum(exposures.values()) / (findings.progress.batches + sum(findings.skipped.values()))
    limits = limits_among(list(ranked), definition.share_limits, definition.arms[0])
    unranked = Ranking(dict.fromkeys(sorted({*arms, *limits})), {}, None)
    shares = unranked.allocate(limits=limits).shares
    return max(
        (definition.warmup - exposures.get(arm, 0.0)) / max(traffic * shares[arm], 1e-9) for arm in cold
    )
