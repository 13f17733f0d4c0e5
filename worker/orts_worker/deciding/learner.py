"""All the statistics of one experiment: pure, deterministic and without a clock."""

from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any, Self

from msgspec import Struct, field, msgpack
from msgspec.structs import replace

from orts_worker.bandit import Ranking, restore
from orts_worker.bandit.checks.outages import Outages
from orts_worker.bandit.checks.rules import Streaks
from orts_worker.bandit.checks.spans import Spans
from orts_worker.bandit.checks.waste import Waste
from orts_worker.deciding import figures, verdicts
from orts_worker.deciding.batch import Batch
from orts_worker.deciding.findings import Findings, SampleSize
from orts_worker.deciding.lifts import Lifts
from orts_worker.deciding.maturity import Maturity
from orts_worker.deciding.models import Models
from orts_worker.deciding.policies import informs, rank, scale_of, shares_of
from orts_worker.deciding.previews import Ahead, Preview, StallsAhead, leaving_out
from orts_worker.messages.definitions import Definition
from orts_worker.messages.outputs import Advice, Allocation, ArmFigures, Checks, Forecast
from orts_worker.messages.segments import SegmentShares
from orts_worker.turns import give_way


class _SavedLearner(Struct):
    """A learner as it is stored."""

    definition: Definition
    live: tuple[str, ...]
    findings: Findings
    policy: dict[str, Any]
    check_model: dict[str, Any] | None = field(name="yardstick")
    ahead: tuple[dict[str, Any], SampleSize, int] | None
    stalls_ahead: StallsAhead | None
    maturity: Maturity = field(default_factory=Maturity)
    lifts: Lifts | None = None


_DECODER = msgpack.Decoder(_SavedLearner)


class Learner:
    """Learns from one goal's batches, and gives the shares and the figures that follow from them.

    Closed batches go to `learn` and open ones to `preview`. Only the shares rest on both. Shares and figures
    are worked out when they are first asked for, and kept until something changes them.
    """

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._live = definition.arms
        self._findings = Findings()
        self._models = Models.new(definition)
        self._maturity = Maturity()
        self._preview = Preview()
        self._ranking: Ranking | None = None
        self._share_ranking: Ranking | None = None
        self._shares: dict[str, float] | None = None
        self._figures: dict[str, ArmFigures] | None = None
        self._forecast: Forecast | None = None

    @property
    def definition(self) -> Definition:
        return self._definition

    @property
    def provisional(self) -> bool:
        """Whether open batches steer the shares."""
        return self._preview.ahead is not None

    @property
    def drifting(self) -> bool:
        return self._findings.drift.verdict == "drifting"

    @property
    def stalled_arms(self) -> list[str]:
        stalled = (self._preview.stalls or self._findings.stalls).stalled
        return [arm for arm in self._live if arm in stalled]

    @property
    def outages(self) -> Outages:
        """Which arms broke and when, as far as closed and open batches show."""
        return (self._preview.stalls or self._findings).outages

    @property
    def spans(self) -> Spans:
        """Each arm's conversions beside the reference's in the closed batches, for a guard's review."""
        return self._findings.spans

    @property
    def advice(self) -> Advice:
        broken = self._findings.outages.ongoing.keys() | self.outages.ongoing.keys()
        live = [arm for arm in self._live if arm in broken] if len(self._live) > 1 else []
        advice = verdicts.advice(self._findings.streaks, self._definition.rules.hold, live)
        if self.provisional and (advice.winner or advice.drop):
            return verdicts.against_open_batches(advice, self._share_ranking_now().leader)
        return advice

    def redefine(self, definition: Definition) -> None:
        """Take new settings. The live arms stay as they were until `set_live`."""
        old, self._definition = self._definition, definition
        self._preview.redefine(definition)
        if definition.effective_decay != old.effective_decay:
            self._models.redefine(definition)
        if definition.arms[0] != old.arms[0]:
            self._findings.rebase()
        if definition.batch_us != old.batch_us:
            self._findings.waste = Waste()
            self._maturity = Maturity(followed=self._maturity.followed)
        if replace(definition.rules, hold=old.rules.hold, act=old.rules.act) != old.rules:
            self.restart_rules()
        self._clear_caches()

    def set_live(self, arms: Sequence[str]) -> None:
        """Name the arms that may get traffic. Shares, rules and `p_best` range over these."""
        if tuple(arms) == self._live:
            return
        if set(arms) != set(self._live):
            self._findings.streaks.keep(arms, newcomers=not set(arms) <= set(self._live))
        self._live = tuple(arms)
        self._clear_caches()

    def forget(self, arm: str) -> None:
        """Marginalise an arm out of everything. If it comes back, it is new."""
        for part in (self._models, self._findings, self._maturity, self._preview):
            part.forget(arm)
        if arm == self._definition.arms[0]:
            self._findings.spans = Spans()
        if arm in self._live:
            self.restart_rules()
        self._clear_caches()

    def restart_rules(self) -> None:
        self._findings.streaks, self._forecast = Streaks(), None

    def learn(self, batch: Batch) -> str | None:
        """Learn from one closed batch. Returns the reason if it was skipped."""
        definition, findings, models = self._definition, self._findings, self._models
        before, scale = models.effects, scale_of(definition)
        findings.watch(batch, definition)
        findings.compare(batch, definition)
        sound = leaving_out(batch, findings.stalls.set_aside)
        # A fixed decay is the published method, which learns from every cell.
        lesson = sound if definition.effective_decay == "auto" else batch
        skip, measured = models.learn(lesson, sound, definition)
        findings.count(batch, skip, scale)
        taught = not skip and informs(batch, definition)
        if self._had_a_choice(batch):
            findings.waste.update(batch.start, batch.arms, taught)
        self._clear_caches()
        if measured:
            findings.drift.update(lesson.arms, before, scale, models.check_model.moving)
            findings.measure(batch, models.effects, definition)
        if not skip:
            findings.progress.add(batch, taught)
        if taught and len(batch.arms) > 1:
            verdicts.judge(findings, definition, self._live, self._ranking_now, models)
        self._maturity.close(batch, definition.open_us // definition.batch_us)
        self._preview.retire(batch.start, findings.progress)
        return skip

    def preview(self, open_batches: Sequence[Batch]) -> None:
        """Replace the provisional view with one of these batches. No batches clear it."""
        self._preview, self._share_ranking, self._shares = Preview(), None, None
        if batches := sorted(open_batches, key=lambda batch: batch.start):
            self._preview = Preview.of(
                batches, self._definition, self._findings, self._maturity, self._models.policy
            )

    def carry_previews_from(self, before: "Learner") -> None:
        """After a refit, take over what only previews can teach, and clear the view until the next."""
        self.preview([])
        self._maturity = before._maturity

    def shares(self) -> dict[str, float]:
        """The live arms' shares of traffic."""
        if not self._live:
            return {}
        if self._shares is None:
            # While every arm is in its warmup, no ranking would change the even split.
            ranking, limits = Ranking(dict.fromkeys(self._live), {}, None), self._definition.share_limits
            if len(self._progress.cold(self._live, self._definition.warmup)) < len(self._live):
                ranking = self._share_ranking_now().past_limits(limits, self._rank_for_shares)
            self._shares = self._shares_of(ranking)
        return dict(self._shares)

    def segment_shares(self) -> list[SegmentShares]:
        """The shares of the segments that have their own. Without segments there are none."""
        return []

    def arm_figures(self) -> dict[str, ArmFigures]:
        """Each arm's counts, rate and lift. They rest on closed batches, so a preview leaves them alone."""
        if self._figures is None:
            ranking = self._ranking_now()
            self._figures = figures.arm_figures(self._findings, self._definition, self._models, ranking)
        return {arm: copy(each) for arm, each in self._figures.items()}

    def describe(self, allocation: Allocation) -> None:
        """Fill in the message's statistics."""
        definition, findings, ranking = self._definition, self._findings, self._ranking_now()
        allocation.leader = ranking.leader
        allocation.reference = definition.arms[0]
        allocation.batches = figures.batch_figures(findings)
        allocation.arms = self.arm_figures()
        allocation.drift = figures.drift_figures(findings, definition, self._models.policy)
        allocation.advice = self.advice
        allocation.aim = definition.aim
        allocation.gain = figures.gain_figures(findings, definition)
        if not allocation.winner and self._awaits_verdict(allocation.advice):
            if self._forecast is None:
                self.work_out_forecasts([self])
            allocation.forecast = self._forecast
        allocation.checks = Checks(
            sample_ratio=findings.sample_ratio.verdict,
            mismatched_arms=list(findings.sample_ratio.mismatched),
            stalled_arms=self.stalled_arms,
            incidents=figures.incidents(self.outages, definition, allocation.experiment),
            wasted_traffic=findings.waste.fraction,
            suggested_batch=figures.suggested_batch(findings, definition, ranking),
        )

    @staticmethod
    def work_out_forecasts(learners: Iterable["Learner"]) -> None:
        """Get some learners' forecasts ready for `describe`. This is far quicker for many at once."""
        prospects = {each: prospect for each in learners if (prospect := each._prospect())}
        for learner, forecast in zip(prospects, verdicts.forecasts([*prospects.values()]), strict=True):
            learner._forecast = forecast

    def dump(self) -> bytes:
        """The whole state. `load` goes on from it bit for bit."""
        models, ahead = self._models, self._preview.ahead
        saved = _SavedLearner(
            self._definition,
            self._live,
            self._findings,
            models.policy.state(),
            None if models.check_model is models.policy else models.check_model.state(),
            (ahead.policy.state(), ahead.progress, ahead.newest) if ahead else None,
            self._preview.stalls,
            self._maturity,
            models.lifts,
        )
        return msgpack.encode(saved)

    @classmethod
    def load(cls, data: bytes) -> Self:
        """Raises ValueError if this is not a dump."""
        saved = _DECODER.decode(data)
        learner = cls(saved.definition)
        learner._live, learner._findings, learner._maturity = saved.live, saved.findings, saved.maturity
        ahead = Ahead(restore(saved.ahead[0]), *saved.ahead[1:]) if saved.ahead else None
        learner._preview = Preview(ahead, saved.stalls_ahead)
        check_model = restore(saved.check_model) if saved.check_model else None
        learner._models = Models(restore(saved.policy), check_model, saved.lifts or learner._models.lifts)
        if saved.lifts is None:
            # Format 1 kept no record of pairs, so the posterior stands in for the batches so far.
            learner._models.lifts.totals = dict(saved.findings.totals)
            learner._models.align_lifts(saved.definition.arms[0])
        return learner

    @property
    def _broken(self) -> list[str]:
        """The broken arms, as far as the shares may know."""
        return list((self.outages if self._definition.provisional else self._findings.outages).ongoing)

    @property
    def _progress(self) -> SampleSize:
        return (self._preview.ahead or self._findings).progress

    def _shares_of(self, ranking: Ranking) -> dict[str, float]:
        cold = self._progress.cold(self._live, self._definition.warmup)
        return shares_of(ranking, self._definition, self._progress.batches, cold, self._broken)

    def _clear_caches(self) -> None:
        self._ranking = self._figures = self._forecast = self._share_ranking = self._shares = None

    def _ranking_now(self) -> Ranking:
        if self._ranking is None:
            broken = self._findings.outages.ongoing
            self._ranking = rank(self._models.policy.settled(), self._definition, broken, self._live)
        return self._ranking

    def _share_ranking_now(self) -> Ranking:
        """The ranking behind the shares, which also knows the open batches and allows for movement."""
        if self._share_ranking is None:
            as_reported = not self.provisional and self._definition.effective_decay != "auto"
            self._share_ranking = self._ranking_now() if as_reported else self._rank_for_shares(self._live)
        return self._share_ranking

    def _rank_for_shares(self, arms: Sequence[str]) -> Ranking:
        return rank((self._preview.ahead or self._models).policy, self._definition, self._broken, arms)

    def _awaits_verdict(self, advice: Advice) -> bool:
        return not (advice.winner or advice.withheld or self.drifting)

    def _prospect(self) -> verdicts.Prospect | None:
        """What to make a forecast from, if one is still wanted."""
        give_way()
        if self._forecast or not self._awaits_verdict(self.advice):
            return None
        return verdicts.Prospect.of(
            self._findings, self._definition, self._ranking_now(), self._models.effects
        )

    def _had_a_choice(self, batch: Batch) -> bool:
        """With one arm on offer there is nothing to learn, and so nothing to waste."""
        if batch.served:
            return sum(share > 0 for share in batch.served.mean.values()) > 1
        return len(self._live) > 1
