"""The series that come from an experiment's allocation, and change only with it."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import asdict

from orts_worker.messages.outputs import Allocation, ArmCounts, ArmFigures, MetricFigures
from orts_worker.messages.segments import Segmentation
from orts_worker.messages.times import SECOND, parse_duration
from orts_worker.stream.metrics import catalogue as m
from orts_worker.stream.metrics.catalogue import Lines, label

# None of Grafana's variable formats escapes all of these, so the picker offers escaped names.
_IN_PROMQL = str.maketrans({"\\": r"\\", '"': r"\"", "$": r"\x24"})
_VERDICTS = {"steady": 0, "drifting": 1, "ok": 0, "mismatch": 1}
_NO_COUNTS = ArmCounts(0, 0)


def add_allocation(lines: Lines, allocation: Allocation) -> Iterator[None]:
    """Add the series in short steps, since 1,000 arms with 20 metrics have over 100,000."""
    own = label("experiment", allocation.experiment)
    _add_experiment(lines, allocation, own)
    if allocation.segmentation:
        _add_segments(lines, allocation, allocation.segmentation, own)
    yield from _add_arms(lines, allocation, own)
    for name, metric in allocation.metrics.items():
        yield from _add_metric(lines, allocation, metric, f"{own},{label('metric', name)}")


def _add_experiment(lines: Lines, allocation: Allocation, own: str) -> None:
    drift, checks, last = allocation.drift, allocation.checks, allocation.batches.last
    facts = {
        "escaped": allocation.experiment.translate(_IN_PROMQL),
        "status": allocation.status,
        "policy": allocation.policy,
        "reward": allocation.reward,
        "reference": allocation.reference or "",
    }
    lines.add(m.INFO, 1, ",".join([own, *(label(*fact) for fact in facts.items())]))
    suggested = parse_duration(checks.suggested_batch) / SECOND if checks.suggested_batch else None
    for metric, value in (
        (m.DECIDED_AT, allocation.time.timestamp()),
        (m.PROVISIONAL, allocation.provisional),
        (m.AWAITS_BACKFILL, allocation.awaits_backfill),
        (m.LAST_BATCH, last.timestamp() if last else None),
        (m.LEVEL, drift.level),
        (m.LEVEL_EXCESS_SD, drift.level_excess_sd),
        (m.DRIFTING, _VERDICTS.get(drift.verdict)),
        (m.INFERRED_DRIFT, drift.inferred_sd),
        (m.MISMATCH, _VERDICTS.get(checks.sample_ratio)),
        (m.WASTED, checks.wasted_traffic),
        (m.SUGGESTED_BATCH, suggested),
        (m.WITHHELD, allocation.advice.withheld is not None),
    ):
        lines.add(metric, value, own)
    if drift.remedy:
        lines.add(m.DRIFT_REMEDY, 1, f"{own},{label('remedy', drift.remedy)}")
    if allocation.gain:
        lines.add_each(m.GAIN, asdict(allocation.gain), own)
    if forecast := allocation.forecast:
        waits = {"low": forecast.low, "median": forecast.median, "high": forecast.high}
        lines.add_each(m.TIME_LEFT, waits, own)
        lines.add(m.TOO_CLOSE, forecast.too_close, own)


def _add_segments(lines: Lines, allocation: Allocation, segmentation: Segmentation, own: str) -> None:
    """No value or cell has a series, since there may be thousands."""
    lines.add(m.SEGMENT_CELLS, segmentation.cells, own)
    lines.add(m.SEGMENT_POOLED, segmentation.pooled_exposures, own)
    for attribute in allocation.attributes:
        differs = attribute in segmentation.differs_by
        lines.add(m.SEGMENTS_DIFFER, differs, f"{own},{label('attribute', attribute)}")
    if segmentation.gain:
        lines.add_each(m.SEGMENT_GAIN, asdict(segmentation.gain), own)


def _add_arms(lines: Lines, allocation: Allocation, own: str) -> Iterator[None]:
    checks, winner, beaten = allocation.checks, allocation.advice.winner, set(allocation.advice.drop)
    stalled, mismatched = set(checks.stalled_arms), set(checks.mismatched_arms)
    incidents = Counter(incident.arm for incident in checks.incidents)
    for arm, figures in allocation.arms.items():
        labels = f"{own},{label('arm', arm)}"
        lines.add(m.SHARE, allocation.shares.get(arm, 0), labels)
        _add_figures(lines, figures, labels)
        if allocation.input == "events":
            still_open = allocation.open.get(arm, _NO_COUNTS)
            lines.add(m.OPEN_EXPOSURES, still_open.exposures, labels)
            lines.add(m.OPEN_CONVERSIONS, still_open.conversions, labels)
        if figures.state == "live":
            lines.add(m.STALLED, arm in stalled, labels)
            lines.add_each(m.ADVICE, {"drop": arm in beaten, "winner": arm == winner}, labels)
        if checks.sample_ratio != "unknown":
            lines.add(m.MISMATCHED, arm in mismatched, labels)
        if limits := allocation.limits.get(arm):
            lines.add_each(m.SHARE_LIMIT, asdict(limits), labels)
        lines.add(m.INCIDENTS, incidents.get(arm), labels)
        yield


def _add_figures(lines: Lines, figures: ArmFigures, labels: str) -> None:
    for metric, value in (
        (m.ARM_EXPOSURES, figures.exposures),
        (m.ARM_CONVERSIONS, figures.conversions),
        (m.P_BEST, figures.p_best),
        (m.EXPECTED_LOSS, figures.expected_loss),
        (m.ADJUSTED_RATE, figures.adjusted_rate),
        (m.CONTRAST, figures.contrast),
        (m.CONTRAST_SD, figures.contrast_sd),
        (m.BATCH_CONTRAST, figures.batch_contrast),
        (m.BATCH_CONTRAST_SD, figures.batch_contrast_sd),
        (m.RAW_LEVEL_EXCESS_SD, figures.level_excess_sd),
        (m.CONTRAST_EXCESS_SD, figures.contrast_excess_sd),
        (m.LEVEL_CONTRAST_RATIO, figures.level_contrast_ratio),
        (m.AUTOCORRELATION, figures.autocorrelation),
        (m.IMPLIED_DECAY, figures.implied_decay),
    ):
        lines.add(metric, value, labels)
    if figures.lift:
        lines.add_each(m.LIFT, asdict(figures.lift), labels)


def _add_metric(lines: Lines, allocation: Allocation, metric: MetricFigures, own: str) -> Iterator[None]:
    lines.add(m.METRIC_INFO, 1, f"{own},{label('reward', metric.reward)},{label('better', metric.better)}")
    lines.add(m.GUARD_MARGIN, metric.guard, own)
    standings = {
        m.GUARD_BREACHED: set(metric.breached),
        m.GUARD_HELD: set(metric.held),
        m.GUARD_EXCUSED: set(metric.excused),
        m.GUARD_IN_DOUBT: set(metric.in_doubt),
    }
    for arm in allocation.shares:
        labels = f"{own},{label('arm', arm)}"
        # A guard reads open batches, so it can judge an arm that has no figures yet.
        if arm in standings[m.GUARD_BREACHED] or (metric.guard is not None and arm != allocation.reference):
            for standing, arms in standings.items():
                lines.add(standing, arm in arms, labels)
        if figures := metric.arms.get(arm):
            lines.add(m.METRIC_EXPOSURES, figures.exposures, labels)
            lines.add(m.METRIC_CONVERSIONS, figures.conversions, labels)
            lines.add(m.METRIC_RATE, figures.adjusted_rate, labels)
            if figures.lift:
                lines.add_each(m.METRIC_LIFT, asdict(figures.lift), labels)
        yield
