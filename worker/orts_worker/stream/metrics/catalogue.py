"""Every metric, and its lines of text. The docs, dashboards and alerts are checked against this list."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


@dataclass(frozen=True, eq=False)
class MetricFamily:
    """One Prometheus metric, with its labels and its help text."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    labels: tuple[str, ...]
    meaning: str


METRICS: list[MetricFamily] = []


def _metric(name: str, labels: str, meaning: str, *, histogram: bool = False) -> MetricFamily:
    kind: Literal["counter", "gauge"] = "counter" if name.endswith("_total") else "gauge"
    METRICS.append(
        MetricFamily(f"orts_{name}", "histogram" if histogram else kind, tuple(labels.split()), meaning)
    )
    return METRICS[-1]


def _experiment(name: str, meaning: str, labels: str = "") -> MetricFamily:
    return _metric(name, f"experiment {labels}", meaning)


def _arm(name: str, meaning: str, labels: str = "") -> MetricFamily:
    return _experiment(name, meaning, f"arm {labels}")


def _by_metric(name: str, meaning: str, labels: str = "") -> MetricFamily:
    return _experiment(name, meaning, f"metric {labels}")


INFO = _experiment(
    "experiment_info",
    "Always 1. `escaped` is the name as it is written inside a PromQL string.",
    "escaped status policy reward reference",
)
DECIDED_AT = _experiment("allocation_timestamp_seconds", "When the allocation was last decided.")
PROVISIONAL = _experiment("allocation_provisional", "1 if open batches steer the shares.")
AWAITS_BACKFILL = _experiment("awaits_backfill", "1 while an unfinished import keeps batches from closing.")
FITTED = _experiment("batches_fitted_total", "Batches that closed and were fitted.")
SKIPPED = _experiment("batches_skipped_total", "Batches that closed and were skipped.", "reason")
AMENDED = _experiment("batches_amended_total", "Times that late events have changed a closed batch.")
LAST_BATCH = _experiment("last_batch_timestamp_seconds", "The start of the last closed batch.")
OVERDUE = _experiment(
    "batch_overdue_seconds",
    "How far the newest events are past the time at which the oldest open batch should close.",
)
EXPOSURES = _experiment("exposures_total", "Exposures received, whether they counted or not.")
DROPPED_EXPOSURES = _experiment(
    "exposures_dropped_total", "Exposures that did not count: `repeated`, `late` or `unenrolled`.", "reason"
)
DROPPED_CONVERSIONS = _experiment(
    "conversions_dropped_total", "Conversions that did not count: `late` or `no_exposure`.", "reason"
)
TWO_ARMS = _experiment("units_in_two_arms_total", "Units that saw a second arm within their window.")
EVENT_COUNTS = _experiment(
    "experiment_events",
    "Each field of the allocation's `events`, as it now stands. A late event can lower some.",
    "field",
)
LEVEL = _experiment("level", "The reference's log odds, or log mean value, as fitted to the last batch.")
LEVEL_EXCESS_SD = _experiment("level_excess_sd", "How much the fitted level moves, beyond sampling noise.")
DRIFTING = _experiment("drifting", "The drift verdict: 1 if the contrasts drift, 0 if they are steady.")
DRIFT_REMEDY = _experiment("drift_remedy_info", "1 while they drift, with advice for the settings.", "remedy")
INFERRED_DRIFT = _experiment("inferred_drift_sd", "With `decay: auto`, how far an effect moves in a batch.")
GAIN = _experiment(
    "gain", "Conversions, or value, gained over an even split: `estimate`, `low` and `high` (95%).", "bound"
)
MISMATCH = _experiment("sample_ratio_mismatch", "1 if the exposures do not follow the published shares.")
WASTED = _experiment("wasted_traffic_ratio", "The part of the exposures in batches that taught nothing.")
SUGGESTED_BATCH = _experiment("suggested_batch_seconds", "A batch length that would not waste traffic.")
WITHHELD = _experiment("winner_withheld", "1 if an arm would have won, but the evidence cannot carry that.")
TIME_LEFT = _experiment(
    "time_to_verdict_seconds",
    "The wait for a winner: `low`, `median` and `high` (80%). One beyond the horizon has no series.",
    "bound",
)
TOO_CLOSE = _experiment("too_close", "1 if the arms are too close to expect a verdict at this traffic.")

SEGMENTS_DIFFER = _experiment("segments_differ", "1 if the arms' effects differ by this.", "attribute")
SEGMENT_CELLS = _experiment("segment_cells", "How many combinations of the attributes' values are counted.")
SEGMENT_POOLED = _experiment("segment_pooled_exposures", "Units past the limits on values and cells.")
SEGMENT_GAIN = _experiment(
    "segment_gain",
    "What shares by segment have gained over the best single arm: `estimate`, `low` and `high` (95%).",
    "bound",
)

SHARE = _arm("allocation_share", "The arm's share of traffic.")
SHARE_LIMIT = _arm("share_limit", "Its `min` and `max` share, if it has limits.", "bound")
ARM_EXPOSURES = _arm("arm_exposures", "Units in closed batches. `exclude` and `reset` lower it.")
ARM_CONVERSIONS = _arm("arm_conversions", "Those of them that converted.")
OPEN_EXPOSURES = _arm("arm_open_exposures", "Units in batches that are still open.")
OPEN_CONVERSIONS = _arm("arm_open_conversions", "Those of them that have converted so far.")
P_BEST = _arm("p_best", "The chance that the arm is the best.")
EXPECTED_LOSS = _arm("expected_loss", "The expected cost of choosing the arm, in the unit of the contrast.")
ADJUSTED_RATE = _arm("adjusted_rate", "Its conversion rate, or mean value, at a level common to all arms.")
LIFT = _arm("lift", "Its relative lift over the reference: `estimate`, `low` and `high` (95%).", "bound")
CONTRAST = _arm("contrast", "The posterior mean of its effect less the reference's.")
CONTRAST_SD = _arm("contrast_sd", "The posterior sd of that.")
BATCH_CONTRAST = _arm("batch_contrast", "The raw contrast in the last batch alone.")
BATCH_CONTRAST_SD = _arm("batch_contrast_sd", "The sampling sd of that.")
RAW_LEVEL_EXCESS_SD = _arm(
    "arm_level_excess_sd", "How much the raw level moves beyond noise, in the batches that held the arm."
)
CONTRAST_EXCESS_SD = _arm("contrast_excess_sd", "How much the raw contrast moves beyond noise.")
LEVEL_CONTRAST_RATIO = _arm("level_contrast_ratio", "The level's excess sd over the contrast's.")
AUTOCORRELATION = _arm("contrast_autocorrelation", "Of the raw contrast, at a lag of one batch.")
IMPLIED_DECAY = _arm("implied_decay", "The decay that the contrast's movement would call for.")
STALLED = _arm("arm_stalled", "1 if the arm has stopped converting while the others go on.")
INCIDENTS = _arm("arm_incidents", "Its spells without conversions that are not excluded, if it has any.")
MISMATCHED = _arm("arm_mismatched", "1 if the arm gets more or fewer exposures than its share.")
ADVICE = _arm("advice", "1 if the rules give this advice for the arm: `drop` or `winner`.", "advice")

METRIC_INFO = _by_metric("metric_info", "Always 1, for each metric beside the goal.", "reward better")
METRIC_EXPOSURES = _by_metric("metric_exposures", "The arm's units in the metric's closed batches.", "arm")
METRIC_CONVERSIONS = _by_metric("metric_conversions", "Those of them that reached the metric's goal.", "arm")
METRIC_RATE = _by_metric("metric_adjusted_rate", "Its rate, or mean value, at a common level.", "arm")
METRIC_LIFT = _by_metric(
    "metric_lift",
    "How much more of the metric the arm has than the reference: `estimate`, `low` and `high` (95%).",
    "arm bound",
)
GUARD_MARGIN = _by_metric("guard_margin_ratio", "How much worse than the reference the guard lets an arm be.")
GUARD_BREACHED = _by_metric(
    "guard_breached", "1 from a breach until the arm is enabled, or is no longer held.", "arm"
)
GUARD_HELD = _by_metric("guard_held", "1 while the arm gets at most an even share, breached or not.", "arm")
GUARD_EXCUSED = _by_metric(
    "guard_excused", "1 while the arm is judged per conversion, since the reference has slumped.", "arm"
)
GUARD_IN_DOUBT = _by_metric("guard_in_doubt", "1 while a live arm may be beyond the margin.", "arm")

CAUGHT_UP = _metric("shard_caught_up", "shard", "0 while a new owner folds the log to its end, then 1.")
STATE_SIZE = _metric("shard_state_bytes", "shard", "The size of the shard's checkpoint in Redis.")
EVENT_TIME_LAG = _metric("event_time_lag_seconds", "shard", "How far event time is behind the wall clock.")
HELD = _metric(
    "event_time_held_seconds",
    "topic partition",
    "How far event time is behind the fastest partition. The labels name the one that it waits for.",
)
TOPIC_RECORDS = _metric("topic_records_total", "topic", "The sum of the offsets reached in an event topic.")
TOPIC_SILENCE = _metric(
    "topic_silence_seconds", "topic", "How long an event topic has been silent while others delivered."
)
TOPIC_DISPUTED = _metric(
    "topic_disputed", "topic", "1 while only some workers read an event topic, so that batches wait for it."
)

BUILD = _metric("build_info", "version", "Always 1.")
WAITING = _metric("waiting", "", "1 while the worker waits for a server or for its assignment.")
EVENTS = _metric(
    "events_total",
    "outcome",
    "Records read: `accepted`, `rejected`, `undeclared` (no such experiment or goal) or `other` traffic.",
)
LAG = _metric("consumer_lag_records", "topic partition", "Records of an event partition yet to be read.")
STEP_DURATION = _metric(
    "step_duration_seconds",
    "step",
    "The time taken by a `checkpoint`, a `publish` or a `log_write` to the shard log.",
    histogram=True,
)


def label(name: str, value: object) -> str:
    return f'{name}="{str(value).translate(_ESCAPES)}"'


class Lines:
    """Samples as lines of Prometheus's text format. Unlike prometheus_client's objects, lines can be kept."""

    def __init__(self) -> None:
        self.by_metric: defaultdict[MetricFamily, list[str]] = defaultdict(list)

    def add(self, metric: MetricFamily, value: float | None, labels: str = "") -> None:
        """Add one sample, unless its value is unknown."""
        if value is not None and math.isfinite(value):
            self.by_metric[metric].append(f"{metric.name}{{{labels}}} {value:.15g}\n")

    def add_each(self, metric: MetricFamily, values: Mapping[str, float | None], labels: str = "") -> None:
        """One series for each of our own words that the metric's last label can take."""
        before = f"{labels}," if labels else ""
        for word, value in values.items():
            self.add(metric, value, f'{before}{metric.labels[-1]}="{word}"')

    def joined(self) -> dict[MetricFamily, str]:
        return {metric: "".join(lines) for metric, lines in self.by_metric.items()}

    def extend(self, joined: dict[MetricFamily, str]) -> None:
        for metric, text in joined.items():
            self.by_metric[metric].append(text)
