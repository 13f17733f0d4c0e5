"""The fleet's health, and which experiments need a look."""

from grafana_foundation_sdk.builders.common import TableSortByFieldState
from grafana_foundation_sdk.builders.dashboard import Dashboard

from deploy.dashboards.panels import board, figure, lines, properties, rows, stacked, with_sections

_OWN = 'job="$job"'
_EXPERIMENT_URL = (
    "/d/orts-experiment?${datasource:queryparam}&${job:queryparam}&${__url_time_range}"
    "&var-experiment=${__data.fields.escaped:percentencode}"
)


def _all(metric: str, more: str = "") -> str:
    return f"{metric}{{{_OWN}{more}}}"


def _rate(metric: str, by: str) -> str:
    return f"sum by ({by}) (rate({_all(metric)}[$__rate_interval]))"


def _each(metric: str, more: str = "") -> str:
    return f"max by (experiment) ({_all(metric, more)})"


def _alerts(more: str = "") -> str:
    return _all("ALERTS", ', alertname=~"Orts.*"' + more)


def _experiments():
    open_exposures = f"max by (experiment, arm) ({_all('orts_arm_open_exposures')})"
    return (
        rows(
            "Experiments",
            "Those with alerts come first; click a name to open it. From guard to mismatch, "
            "1 needs a look, 0 is fine and a dash is unknown or none. "
            "Wasted traffic calls for longer batches.",
            {
                "alerts": (
                    f"count by (experiment) ({_alerts()} and on (experiment) {_all('orts_experiment_info')})"
                    f" or 0 * {_each('orts_experiment_info')}",
                    "short",
                ),
                "known": (f"max by (experiment, escaped, status) ({_all('orts_experiment_info')})", "short"),
                "guard breached": (_each("orts_guard_breached"), "short"),
                "arm held": (_each("orts_guard_held"), "short"),
                "drifting": (_each("orts_drifting"), "short"),
                "stalled arm": (_each("orts_arm_stalled"), "short"),
                "incidents": (_each("orts_arm_incidents"), "short"),
                "winner": (_each("orts_advice", ', advice="winner"'), "short"),
                "arm to drop": (_each("orts_advice", ', advice="drop"'), "short"),
                "segments differ": (_each("orts_segments_differ"), "short"),
                "mismatch": (_each("orts_sample_ratio_mismatch"), "short"),
                "wasted": (_each("orts_wasted_traffic_ratio"), "percentunit"),
                "batches fitted": (_each("orts_batches_fitted_total"), "short"),
                "open exposures": (f"sum by (experiment) ({open_exposures})", "locale"),
                "time left": (_each("orts_time_to_verdict_seconds", ', bound="median"'), "s"),
                "best p_best": (_each("orts_p_best"), "percentunit"),
                "gain": (_each("orts_gain", ', bound="estimate"'), "short"),
            },
        )
        .height(10)
        .sort_by([TableSortByFieldState().display_name("alerts").desc(True)])
        .override_by_name("experiment", properties(links=[{"title": "Open", "url": _EXPERIMENT_URL}]))
        .override_by_regexp(
            "/^(known|escaped)$/", properties(custom_hidden=True, custom_hideFrom={"viz": True})
        )
    )


def fleet() -> Dashboard:
    lag = f"max by (topic, partition) ({_all('orts_consumer_lag_records')})"
    held = f"max by (topic, partition) ({_all('orts_event_time_held_seconds')})"
    faults = _alerts(', severity!="info"')
    steps = _rate("orts_step_duration_seconds_bucket", "step, le")
    sections = {
        "Now": [
            figure("Workers", "Those that answer a scrape.", f"sum({_all('up')})"),
            figure(
                "Experiments",
                "Those that a worker owns.",
                f"count({_each('orts_experiment_info')}) or vector(0)",
            ),
            figure(
                "Alerts",
                "Pending or firing, but not news such as a winner.",
                f"count({faults}) or vector(0)",
                bad=1,
            ),
            figure("Records read", "From all event topics.", _rate("orts_events_total", "job"), "cps"),
            figure("Records to read", "Near 0, except in a catch-up.", f"sum({lag})", bad=100_000),
            figure(
                "Event time is behind by",
                "Batches close by event time. It stands still while no events come, which is no fault.",
                f"max({_all('orts_event_time_lag_seconds')})",
                "s",
            ),
            _experiments(),
            rows(
                "Alerts",
                "Empty when all is well. docs/runbook.md has an entry for each.",
                {"count": (f"count without (job, __name__) ({_alerts()})", "short")},
            ).height(5),
        ],
        "Events": [
            stacked(
                lines(
                    "Records by outcome",
                    "Rejected records are in the rejected topic, with the cause. Undeclared ones name an "
                    "experiment or a goal that nobody has applied.",
                    {"{{outcome}}": _rate("orts_events_total", "outcome")},
                    "cps",
                    12,
                )
            ),
            lines(
                "Consumer lag",
                "If it keeps rising, add workers, and partitions for them to read.",
                {"{{topic}}": f"sum by (topic) ({lag})"},
                span=12,
            ),
            lines(
                "The partition that holds time back",
                "How far it trails the fastest one. Batches close this much later than they could.",
                {"{{topic}} {{partition}}": held},
                "s",
                12,
            ),
            lines(
                "Silence of each topic",
                "It grows only while other topics deliver. At ORTS_OUTAGE, time stops waiting for the topic.",
                {"{{topic}}": f"max by (topic) ({_all('orts_topic_silence_seconds')})"},
                "s",
                12,
            ),
        ],
        "Workers": [
            lines(
                "Time per step, 99th percentile",
                "A checkpoint waits for Redis; a publish and a log write wait for Kafka.",
                {"{{step}}": f"histogram_quantile(0.99, {steps})"},
                "s",
                6,
            ),
            stacked(
                lines(
                    "State in Redis",
                    "It grows with distinct units until `remember` has passed. Redis must hold the sum.",
                    {"shard {{shard}}": f"max by (shard) ({_all('orts_shard_state_bytes')})"},
                    "bytes",
                    6,
                )
            ),
            lines(
                "Processor",
                "A worker uses one core at most. Near 100% outside a catch-up, add one.",
                {"{{instance}}": _rate("orts_process_cpu_seconds_total", "instance")},
                "percentunit",
                6,
            ),
            lines(
                "Memory",
                "It follows the state of the worker's shards. Leave room to take over another worker's.",
                {"{{instance}}": _all("orts_process_resident_memory_bytes")},
                "bytes",
                6,
            ),
        ],
    }
    return with_sections(board("orts-fleet", "orts-worker: fleet"), sections)
