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
        "advice: winner": (_arms("orts_advice", ', advice="winner"'), "bool_yes_no"),
        "advice: drop": (_arms("orts_advice", ', advice="drop"'), "bool_yes_no"),
        "stalled": (_arms("orts_arm_stalled"), "bool_yes_no"),
    }
    return [
        word("Status", "A paused one keeps its shares.", _of("orts_experiment_info", "status"), "status"),
        word("Leader", "The arm most likely to be the best.", f"topk(1, {_arms('orts_p_best')})", "arm"),
        figure(
            "Gain",
            "Conversions, or value, earned beyond an even split. Its interval is below.",
            _of("orts_gain", more=_bound("estimate")),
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
            "misleads, since the shares move.",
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
            "still. A run outside it is drift.",
            f"{contrast} - {spread}",
            f"{contrast} + {spread}",
            {"this batch": raw, "all batches": contrast},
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
        .no_value("needs decay: auto"),
    ]


def _flow():
    return [
        band(
            "Gain over an even split",
            "Conversions, or value, so far, with a 95% interval.",
            _of("orts_gain", more=_bound("low")),
            _of("orts_gain", more=_bound("high")),
            {"gain": _of("orts_gain", more=_bound("estimate"))},
            span=8,
        ),
        lines(
            "Batches closed",
            "Running totals. A skipped batch teaches nothing; a few on a quiet night do no harm.",
            {
                "fitted": _of("orts_batches_fitted_total"),
                "skipped": f"sum({_of('orts_batches_skipped_total', 'reason')})",
            },
        ),
        lines(
            "Events",
            "Repeats are normal. Late events call for a longer `grace`. With `input: counts` this is empty.",
            {
                "exposures": _rate("orts_exposures_total", "experiment"),
                "exposures: {{reason}}": _rate("orts_exposures_dropped_total", "reason"),
                "conversions: {{reason}}": _rate("orts_conversions_dropped_total", "reason"),
            },
            "cps",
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
        "The chosen arm against the reference": _one_arm(),
        "Drift": _movement(),
        "Results and input": _flow(),
    }
    return with_sections(whole, sections)
