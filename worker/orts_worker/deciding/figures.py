"""The statistical figures of an allocation message, from closed batches alone."""

import math
import shlex

from orts_worker.bandit import Policy, Ranking
from orts_worker.bandit.checks.movement import Movement, Series, implied_decay, level_contrast_ratio
from orts_worker.bandit.checks.outages import Outages
from orts_worker.deciding.findings import Findings
from orts_worker.deciding.models import Models
from orts_worker.messages.definitions import Definition
from orts_worker.messages.outputs import ArmFigures, Batches, Drift, Incident, Interval
from orts_worker.messages.times import format_time, parse_duration, to_datetime

_ROUND_NAMES = (
    "15s",
    "1m",
    "5m",
    "15m",
    "30m",
    "1h",
    "3h",
    "6h",
    "12h",
    "1d",
    "2d",
    "3d",
    "7d",
    "14d",
    "28d",
)
_ROUND_LENGTHS = {name: parse_duration(name) for name in _ROUND_NAMES}
_TOLERABLE_WASTE = 0.1


def batch_figures(findings: Findings) -> Batches:
    return Batches(
        fitted=findings.progress.batches,
        skipped=sum(findings.skipped.values()),
        last=None if findings.last is None else to_datetime(findings.last),
        skipped_by_reason=dict(findings.skipped),
    )


def drift_figures(findings: Findings, definition: Definition, policy: Policy) -> Drift:
    movement = _trusted_movement(findings.levels.series())
    return Drift(
        verdict=findings.drift.verdict,
        level=findings.level,
        level_excess_sd=movement.excess_sd if movement else None,
        inferred_sd=policy.inferred_drift,
        remedy=drift_remedy(definition) if findings.drift.verdict == "drifting" else None,
    )


def drift_remedy(definition: Definition) -> str:
    decay = definition.effective_decay
    if decay == "auto":
        return "The shares follow by themselves. Find out what changed before you rely on a lift or a winner."
    if definition.policy == "or-ts":
        return "Set `decay: auto`, so that the shares follow."
    return (
        f"{'Raise `decay`' if decay else 'Set a `decay` such as 0.05'}, so that old batches count for less."
    )


def incidents(outages: Outages, definition: Definition, key: str) -> list[Incident]:
    found = []
    for arm, start, last, recovered in outages.all():
        end = last + definition.batch_us
        span = ["--from", format_time(start), "--to", format_time(end)]
        # A key that starts with a dash would be read as an option.
        words = [*span, "--arm", arm, "--", key] if key.startswith("-") else [key, *span, "--arm", arm]
        command = shlex.join(["orts-worker", "exclude", *words])
        times = {"start": to_datetime(start), "end": to_datetime(end)}
        found.append(Incident(arm=arm, recovered=recovered, command=command, **times))
    return found


def gain_figures(findings: Findings, definition: Definition) -> Interval | None:
    """Positive is good: with `better: lower` it is what adapting has avoided."""
    if (gain := findings.gain.interval()) is None:
        return None
    estimate, low, high = gain
    return Interval(-estimate, -high, -low) if definition.better == "lower" else Interval(*gain)


def suggested_batch(findings: Findings, definition: Definition, ranking: Ranking) -> str | None:
    """The shortest round length that would waste next to nothing, if much is being wasted."""
    if (findings.waste.fraction or 0.0) <= _TOLERABLE_WASTE:
        return None
    largest_share = max((chance for chance in ranking.p_best.values() if chance), default=0.5)
    largest_share = min(largest_share, 1 - definition.least_share * (len(ranking.p_best) - 1))
    needed = findings.waste.length_needed(definition.batch_us, largest_share)
    longer = [name for name, length in _ROUND_LENGTHS.items() if length > definition.batch_us]
    if needed is None or not longer:
        return None
    return next((name for name in longer if _ROUND_LENGTHS[name] >= needed), longer[-1])


def arm_figures(
    findings: Findings, definition: Definition, models: Models, ranking: Ranking
) -> dict[str, ArmFigures]:
    reference, policy, check_model = definition.arms[0], models.policy, models.check_model
    arms = {
        arm: ArmFigures(p_best=ranking.p_best.get(arm), expected_loss=ranking.expected_loss.get(arm))
        for arm in (*definition.arms, *findings.totals)
    }
    for arm, total in findings.totals.items():
        arms[arm].exposures, arms[arm].conversions = total[:2]
    contrasts = policy.contrasts(reference)
    for arm in contrasts.keys() & arms.keys():
        arms[arm].contrast, arms[arm].contrast_sd = contrasts[arm]

    linked = contrasts if check_model is policy else check_model.contrasts(reference)
    rated = reference
    if not linked:
        # No arm has met the reference, so there are no lifts. The others may still have rates.
        rated = next(iter(check_model.compared(list(arms))), reference)
    for arm, (rate, lift) in models.lifts.figures(rated, linked or check_model.contrasts(rated)).items():
        arms[arm].adjusted_rate = rate
        arms[arm].lift = Interval(*lift) if lift and rated == reference else None

    if reference in findings.estimates:
        levels = findings.estimates[reference].series()
        level = _trusted_movement(levels)
        for arm, history in findings.estimates.items():
            if arm != reference:
                estimates, shared = history.series().beside(levels)
                contrast = estimates.minus(shared)
                _add_last_batch(arms[arm], contrast, findings.last)
                if own_level := level if shared is levels else _trusted_movement(shared):
                    moved = None if estimates.thin() else contrast.movement()
                    _add_movement(arms[arm], own_level, moved, linked[arm][1] if arm in linked else None)
    return arms


def _trusted_movement(series: Series) -> Movement | None:
    return None if series.thin() else series.movement()


def _add_last_batch(figures: ArmFigures, contrasts: Series, last: int | None) -> None:
    if len(contrasts.times) and last is not None and contrasts.times[-1] == float(last):
        estimate, variance = float(contrasts.estimates[-1]), float(contrasts.variances[-1])
        if math.isfinite(estimate) and math.isfinite(variance):
            figures.batch_contrast, figures.batch_contrast_sd = estimate, math.sqrt(variance)


def _add_movement(
    figures: ArmFigures, level: Movement, contrast: Movement | None, posterior_sd: float | None
) -> None:
    figures.level_excess_sd = level.excess_sd
    if contrast is None:
        return
    figures.contrast_excess_sd = contrast.excess_sd
    figures.level_contrast_ratio = level_contrast_ratio(level, contrast)
    figures.autocorrelation = contrast.autocorrelation
    figures.implied_decay = None if posterior_sd is None else implied_decay(contrast, posterior_sd)
