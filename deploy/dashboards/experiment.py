"""One experiment: where its traffic goes, who leads, and whether to believe it."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from deploy.dashboards.panels import (
    band,
    board,
    figure,
    lines,
    picker,
    rows,
    stacked,
    verdict,
    with_sections,
    word,
    words,
)

# The picker's values are escaped by the worker. An arm's name is not, so it goes in a raw string.
_OWN = 'job="$job", experiment="${experiment:raw}"'
_ARM = ", arm=`${arm:raw}`"


def _of(metric: str, by: str = "experiment", more: str = "") -> str:
    """Taking the maximum joins the series of the workers that have owned the experiment."""
    return f"max by ({by}) ({metric}{{{_OWN}{more}}})"


def _arms(metric: str, more: str = "") -> str:
    return _of(metric, "arm", more)


def _bound(bound: str) -> str:
    return f', bound="{bound}"'


def _rate(metric: str, by: str) -> str:
    return f"sum by ({by}) (rate({metric}{{{_OWN}}}[$__rate_interval]))"


def _interval(title: str, how: str, metric: str, middle: str = "estimate", unit: str = "short"):
    low, inside, high = (_of(metric, more=_bound(bound)) for bound in ("low", middle, "high"))
    return band(title, how, low, high, {middle: inside}, unit, span=8)


def _summary():
    arms = {
        "share": (_arms("orts_allocation_share"), "percentunit"),
        "p_best": (_arms("orts_p_best"), "percentunit"),
        "adjusted rate": (_arms("orts_adjusted_rate"), "short"),
        "lift": (_arms("orts_lift", _bound("estimate")), "percentunit"),
        "lift, low": (_arms("orts_lift", _bound("low")), "percentunit"),
        "lift, high": (_arms("orts_lift", _bound("high")), "percentunit"),
        "exposures": (_arms("orts_arm_exposures"), "locale"),
        "conversions": (_arms("orts_arm_conversions"), "locale"),
        "open exposures": (_arms("orts_arm_open_exposures"), "locale"),
        "open conversions": (_arms("orts_arm_open_conversions"), "locale"),
        "least share": (_arms("orts_share_limit", _bound("min")), "percentunit"),
        "most share": (_arms("orts_share_limit", _bound("max")), "percentunit"),
        "advice: winner": (_arms("orts_advice", ', advice="winner"'), "bool_yes_no"),
        "advice: drop": (_arms("orts_advice", ', advice="drop"'), "bool_yes_no"),
        "stalled": (_arms("orts_arm_stalled"), "bool_yes_no"),
        "incidents": (_arms("orts_arm_incidents"), "short"),
    }
    return [
        word("Status", "A paused one keeps its shares.", _of("orts_experiment_info", "status"), "status"),
        word("Leader", "The arm most likely to be the best.", f"topk(1, {_arms('orts_p_best')})", "arm"),
        word(
            "Winner",
            "The arm that the stop rule names.",
            _arms("orts_advice", ', advice="winner"') + " == 1",
            "arm",
        ).no_value("none yet"),
        verdict(
            "Winner withheld",
            "The stop rule is met, but a guard, a segment or a broken arm is in the way. See the page.",
            _of("orts_winner_withheld"),
            "no",
            "yes",
        ),
        figure(
            "Time left",
            "The median wait for a winner at this traffic. Its range is below.",
            _of("orts_time_to_verdict_seconds", more=_bound("median"))
            + f" or -({_of('orts_too_close')} == 1)",
            "s",
        ).mappings(words({"-1": "too close"})),
        figure(
            "Gain",
            "Conversions, or value, earned beyond an even split. Its interval is below.",
            _of("orts_gain", more=_bound("estimate")),
        ),
        figure(
            "Open exposures",
            "Units in batches that have not closed. They show within seconds, long before rates and lifts.",
            f"sum({_arms('orts_arm_open_exposures')})",
            "locale",
        ),
        verdict(
            "Guards",
            "Breached means that an arm is worse than the reference by more than a metric's margin.",
            _of("orts_guard_breached"),
            "not breached",
            "breached",
        ).no_value("none set"),
        figure(
            "Incidents",
            "Spells in which an arm stopped converting. The page has the command that excludes each.",
            f"sum({_arms('orts_arm_incidents')}) or 0 * sum({_of('orts_experiment_info')})",
            bad=1,
        ),
        verdict(
            "Contrasts",
            "Drifting means that the differences between arms are changing. A moving level does not count.",
            _of("orts_drifting"),
            "steady",
            "drifting",
        ),
        verdict(
            "Sample ratio",
            "Whether the exposures follow the published shares.",
            _of("orts_sample_ratio_mismatch"),
            "ok",
            "mismatch",
        ),
        figure(
            "Wasted traffic",
            "Exposures in batches that taught nothing. `orts-worker doctor` names a better batch length.",
            _of("orts_wasted_traffic_ratio"),
            "percentunit",
            bad=0.1,
        ),
        rows(
            "Arms",
            "Compare arms by adjusted rate, or by lift with its 95% interval. Conversions over exposures "
            "misleads, since the shares move. Only the open counts include batches that have not closed.",
            arms,
        ).height(6),
        stacked(
            lines(
                "Where traffic goes",
                "The published shares. They may also rest on open batches, and so run ahead of the rest.",
                {"{{arm}}": _arms("orts_allocation_share")},
                "percentunit",
                12,
            )
        ).max(1),
        lines(
            "Chance of being the best",
            "From closed batches alone. An early lead often fades: wait for the advice.",
            {"{{arm}}": _arms("orts_p_best")},
            "percentunit",
            12,
        )
        .min(0)
        .max(1),
    ]


def _metrics():
    def each(metric: str, more: str = "") -> str:
        return _of(metric, "metric, arm", more)

    columns = {
        "adjusted rate": (each("orts_metric_adjusted_rate"), "short"),
        "lift": (each("orts_metric_lift", _bound("estimate")), "percentunit"),
        "lift, low": (each("orts_metric_lift", _bound("low")), "percentunit"),
        "lift, high": (each("orts_metric_lift", _bound("high")), "percentunit"),
        "exposures": (each("orts_metric_exposures"), "locale"),
        "conversions": (each("orts_metric_conversions"), "locale"),
        "guard: breached": (each("orts_guard_breached"), "bool_yes_no"),
        "guard: held": (each("orts_guard_held"), "bool_yes_no"),
        "guard: excused": (each("orts_guard_excused"), "bool_yes_no"),
        "guard: in doubt": (each("orts_guard_in_doubt"), "bool_yes_no"),
    }
    declared = _of("orts_metric_info", "metric, reward, better")
    margin = f"{declared} * on (metric) group_left {_of('orts_guard_margin_ratio', 'metric')}"
    return [
        rows(
            "Metrics",
            "A positive lift is more of the metric, which is bad where lower is better. "
            "Guards also read open batches, so they can be ahead of the figures. "
            "If an arm is held or excused, check that the reference is sound.",
            columns,
        ).height(6),
        lines(
            "Lifts on each metric",
            "Over the reference, from each metric's closed batches. The table has the intervals.",
            {"{{metric}}: {{arm}}": each("orts_metric_lift", _bound("estimate"))},
            "percentunit",
            16,
        ),
        rows(
            "Guards' margins",
            "How much worse than the reference an arm may be before it is disabled.",
            {"margin": (margin, "percentunit")},
            8,
        ),
    ]


def _segments():
    return [
        rows(
            "Do the arms differ by segment?",
            "Different base rates do not count. The page has the results for each value.",
            {"effects differ": (_of("orts_segments_differ", "attribute"), "bool_yes_no")},
            8,
        ),
        _interval(
            "Gain from shares by segment",
            "Over the best single arm, with a 95% interval. It is negative where segments agree.",
            "orts_segment_gain",
        ).no_value("needs per_segment"),
        lines(
            "Cells",
            "Units are pooled once an attribute has too many values, as when it is an id.",
            {"cells": _of("orts_segment_cells"), "pooled units": _of("orts_segment_pooled_exposures")},
        ).min(0),
    ]


def _one_arm():
    contrast, raw = _arms("orts_contrast", _ARM), _arms("orts_batch_contrast", _ARM)
    spread = f"2 * {_arms('orts_batch_contrast_sd', _ARM)}"
    return [
        lines(
            "The level",
            "The whole site's log odds in each batch. It may jump about freely: that misleads no share.",
            {"level": _of("orts_level")},
            span=12,
        ).line_width(2),
        band(
            "The contrast in its band",
            "The band is where a batch's own contrast should fall, 19 times in 20, if the arm's effect holds "
            "still. Drift shows as a run outside it, or, once `decay: auto` follows, as a step in the band.",
            f"{contrast} - {spread}",
            f"{contrast} + {spread}",
            {"this batch": raw, "estimate": contrast},
        ),
        band(
            "Lift over the reference",
            "With its 95% interval. While that spans 0, the arm may be better or worse.",
            _arms("orts_lift", _ARM + _bound("low")),
            _arms("orts_lift", _ARM + _bound("high")),
            {"lift": _arms("orts_lift", _ARM + _bound("estimate"))},
            "percentunit",
        ),
        lines(
            "Uncertainty",
            "The contrast's sd, and what choosing this arm is expected to cost. Both fall as evidence comes.",
            {"sd": _arms("orts_contrast_sd", _ARM), "expected loss": _arms("orts_expected_loss", _ARM)},
            span=12,
        ).min(0),
    ]


def _movement():
    movement = {
        "level, excess sd": "orts_arm_level_excess_sd",
        "contrast, excess sd": "orts_contrast_excess_sd",
        "level/contrast": "orts_level_contrast_ratio",
        "autocorrelation": "orts_contrast_autocorrelation",
        "implied decay": "orts_implied_decay",
    }
    return [
        lines(
            "When it drifted",
            "1 while the verdict is drifting. It lasts for 24 batches after the last sign of a move.",
            {"drifting": _of("orts_drifting")},
        )
        .min(0)
        .max(1)
        .fill_opacity(40),
        word(
            "What to do",
            "Advice that fits the experiment's policy and decay.",
            _of("orts_drift_remedy_info", "remedy"),
            "remedy",
        )
        .no_value("Nothing: no drift has shown.")
        .span(16)
        .height(8),
        rows(
            "Movement beyond noise",
            "A level/contrast ratio far above 1 is what OR-TS is for. Positive autocorrelation is drift. "
            "An arm with under about ten conversions a batch has no figures.",
            {heading: (_arms(metric), "short") for heading, metric in movement.items()},
            16,
        ),
        lines(
            "Inferred drift",
            "With `decay: auto`, how far an effect seems to move in a batch. Near 0, nothing is forgotten.",
            {"sd": _of("orts_inferred_drift_sd")},
        )
        .min(0)
        .no_value("only with decay: auto"),
    ]


def _flow():
    return [
        _interval(
            "Gain over an even split", "Conversions, or value, so far, with a 95% interval.", "orts_gain"
        ),
        _interval(
            "Time left",
            "Four waits in five lie in the band. A line stops where the wait is beyond the horizon.",
            "orts_time_to_verdict_seconds",
            "median",
            "s",
        ),
        lines(
            "Open exposures",
            "Units in batches that have not closed. With `input: counts` this is empty.",
            {"{{arm}}": _arms("orts_arm_open_exposures")},
        ).min(0),
        lines(
            "Batches closed",
            "Running totals. A skipped batch teaches nothing; a few on a quiet night do no harm. "
            "An amendment is a late event being counted.",
            {
                "fitted": _of("orts_batches_fitted_total"),
                "skipped": f"sum({_of('orts_batches_skipped_total', 'reason')})",
                "amendments": _of("orts_batches_amended_total"),
            },
            span=12,
        ),
        lines(
            "Events",
            "Repeats are normal. Late ones came too late to amend a batch: raise `lateness`. "
            "With `input: counts` this is empty.",
            {
                "exposures": _rate("orts_exposures_total", "experiment"),
                "exposures: {{reason}}": _rate("orts_exposures_dropped_total", "reason"),
                "conversions: {{reason}}": _rate("orts_conversions_dropped_total", "reason"),
            },
            "cps",
            12,
        ),
    ]


def experiment() -> Dashboard:
    whole = (
        board("orts-experiment", "orts-worker: experiment")
        .with_variable(
            picker("experiment", "Experiment", 'label_values(orts_experiment_info{job="$job"}, escaped)')
        )
        .with_variable(picker("arm", "Arm", f"label_values(orts_contrast{{{_OWN}}}, arm)"))
    )
    sections = {
        "Who leads": _summary(),
        "Metrics and guards": _metrics(),
        "Segments": _segments(),
        "The chosen arm against the reference": _one_arm(),
        "Drift": _movement(),
        "Results and input": _flow(),
    }
    return with_sections(whole, sections)
