"""Each case changes a healthy deployment's series, one sample a minute, and promtool says what fires."""

import pytest
import yaml

from tests.deploy.files import RULES, alerts, rules, tool

FITTED = 'orts_batches_fitted_total{experiment="e",'
SKIPPED = 'orts_batches_skipped_total{experiment="e",reason="no_conversions",'
EXCLUDED = 'orts_batches_skipped_total{experiment="e",reason="excluded",'
UNITS = 'orts_arm_exposures{experiment="e",arm="a",'
CONVERTED = 'orts_arm_conversions{experiment="e",arm="a",'
EXPOSURES = 'orts_exposures_total{experiment="e",'
LATE_EXPOSURES = 'orts_exposures_dropped_total{experiment="e",reason="late",'
LATE_CONVERSIONS = 'orts_conversions_dropped_total{experiment="e",reason="late",'
DRIFTING = 'orts_drifting{experiment="e",'
STALLED = 'orts_arm_stalled{experiment="e",arm="a",'
MISMATCH = 'orts_sample_ratio_mismatch{experiment="e",'
GAIN = 'orts_gain{experiment="e",bound="estimate",'
GAIN_AT_MOST = 'orts_gain{experiment="e",bound="high",'
SHARE_A, SHARE_B = (f'orts_allocation_share{{experiment="e",arm="{arm}",' for arm in "ab")
OVERDUE = 'orts_batch_overdue_seconds{experiment="e",'
CONCLUDED = 'orts_experiment_info{experiment="e",status="concluded",'
RUNNING = 'orts_experiment_info{experiment="e",status="running",'
WON = 'orts_advice{experiment="e",arm="b",advice="winner",'
BEATEN = 'orts_advice{experiment="e",arm="a",advice="drop",'
AT_LEAST = 'orts_share_limit{experiment="e",arm="a",bound="min",'
AT_MOST = 'orts_share_limit{experiment="e",arm="b",bound="max",'
BREACHED = 'orts_guard_breached{experiment="e",metric="refunds",arm="b",'
ARM_HELD = 'orts_guard_held{experiment="e",metric="refunds",arm="b",'
INCIDENTS = 'orts_arm_incidents{experiment="e",arm="a",'
DISPUTED = 'orts_topic_disputed{topic="orders",'
DEGRADED, LOST = "orts_serve_degraded{", 'orts_serve_evaluations_total{sticky="true",exposure="lost",'
SILENCE = 'orts_topic_silence_seconds{topic="orders",'
RECORDS = 'orts_topic_records_total{topic="orders",'
HELD = 'orts_event_time_held_seconds{topic="orders",partition="0",'
ACCEPTED = 'orts_events_total{outcome="accepted",'
REJECTED = 'orts_events_total{outcome="rejected",'
LAG = 'orts_consumer_lag_records{topic="orders",partition="0",'
WAITING, STARTED, UP = "orts_waiting{", "orts_process_start_time_seconds{", "up{"
# Put after a name, it gives the series to a second worker.
OTHER = " "

HEALTHY = {
    **dict.fromkeys([SKIPPED, EXCLUDED, LATE_EXPOSURES, LATE_CONVERSIONS, DRIFTING, STALLED], "0x240"),
    **dict.fromkeys([MISMATCH, OVERDUE, SILENCE, HELD, REJECTED, WAITING], "0x240"),
    **dict.fromkeys([UNITS, EXPOSURES, ACCEPTED], "100000+1000x240"),
    **dict.fromkeys([CONVERTED, RECORDS], "3000+30x240"),
    **dict.fromkeys([WON, BEATEN, BREACHED, DISPUTED, DEGRADED, LOST], "0x240"),
    RUNNING: "1x240",
    FITTED: "100+1x240",
    GAIN: "500x240",
    GAIN_AT_MOST: "600x240",
    LAG: "50x240",
    STARTED: "1000x240",
    UP: "1x240",
}
NOTHING_FITS = {FITTED: "100x240", SKIPPED: "0+1x240", CONVERTED: "3000x240"}
ORDERS_STOP = {RECORDS: "0+30x120 3600x120", SILENCE: "0x120 60+60x120", HELD: "0x120 60+60x120"}
LONG_CONCLUDED = {RUNNING: "_x240", CONCLUDED: "1x240"}
LOSING = {GAIN: "-500x240", GAIN_AT_MOST: "-400x240"}
FROM_100 = "0x100 1x140"

FIRING = [
    ("OrtsWinner", {WON: FROM_100, BEATEN: FROM_100}),
    ("OrtsWinner", {WON: FROM_100, RUNNING: "1x100 stale", CONCLUDED: "_x101 1x140"}),
    ("OrtsArmCanBeDropped", {BEATEN: FROM_100, AT_LEAST: "0x240"}),
    ("OrtsGuardBreached", {BREACHED: FROM_100}),
    ("OrtsGuardBreached", {BREACHED: FROM_100, ARM_HELD: FROM_100}),
    ("OrtsGuardBreached", LONG_CONCLUDED | {BREACHED: FROM_100}),
    ("OrtsArmStoppedConverting", {STALLED: FROM_100, INCIDENTS: "_x101 1x140"}),
    ("OrtsArmStoppedConverting OrtsIncidentNotExcluded", {STALLED: "1x100 stale", INCIDENTS: "1x240"}),
    ("OrtsSampleRatioMismatch", dict.fromkeys([MISMATCH, WON], FROM_100)),
    ("OrtsLosingToEvenSplit", LOSING | {AT_LEAST: "0.05x240", AT_MOST: "1x240"}),
    ("OrtsTopicsDiffer", {DISPUTED: FROM_100}),
    ("OrtsServeDegraded", {DEGRADED: FROM_100}),
    ("OrtsServeLosingExposures", {LOST: "0x100 5x140"}),
    ("OrtsBatchesSkipped", NOTHING_FITS | {UNITS: "100000+20x240"}),
    ("OrtsBatchesSkipped", NOTHING_FITS | {FITTED: "0x240", CONVERTED: "0x240"}),
    ("OrtsContrastsDrifting", {DRIFTING: FROM_100}),
    ("OrtsSampleRatioMismatch", dict.fromkeys([MISMATCH, BEATEN], FROM_100)),
    ("OrtsLosingToEvenSplit", LOSING | {SHARE_A: "0.6x240", SHARE_B: "0.4x240"}),
    ("OrtsEventsLate", {LATE_EXPOSURES: "0+100x240"}),
    ("OrtsEventsLate", {LATE_CONVERSIONS: "0+3x240"}),
    ("OrtsBatchesNotClosing", {OVERDUE: "0+60x240"}),
    ("OrtsTopicSilent", ORDERS_STOP | {RECORDS: "0+300x120 36000x120", OVERDUE: "0+60x240"}),
    ("OrtsTopicSilent", {RECORDS: "7x240", SILENCE: "40000+60x240"}),
    ("OrtsEventsRejected", {REJECTED: "0+50x240"}),
    ("OrtsLagGrowing", {LAG: "0+5000x240"}),
    ("OrtsWorkerWaiting", {WAITING: FROM_100}),
    ("OrtsWorkerRestarting", {STARTED: "1000x100 2000+300x5 3500x135"}),
    ("OrtsWorkerDown", {UP + OTHER: "1x100 0x140"}),
    ("OrtsNoWorkers", {UP: "1x100 stale"}),
    ("OrtsNoWorkers OrtsWorkerDown", {UP: "1x100 0x140"}),
]
QUIET = {
    "healthy": {},
    "no visitors at all": {
        name: f"{values.split('+')[0].split('x')[0]}x240" for name, values in HEALTHY.items()
    },
    "a quiet night": NOTHING_FITS | {UNITS: "100000+2x240"},
    "a small site before its first conversion": NOTHING_FITS | {UNITS: "0+1x240", CONVERTED: "0x240"},
    "some batches skipped": {SKIPPED: "0+1x240"},
    "batches excluded": NOTHING_FITS | {SKIPPED: "0x240", EXCLUDED: "0+1x240"},
    "findings about a concluded experiment": LONG_CONCLUDED
    | dict.fromkeys([DRIFTING, STALLED, MISMATCH, INCIDENTS], "1x240"),
    "advice about a concluded experiment": LONG_CONCLUDED | {WON: "1x240"},
    "an arm that is held on suspicion": {ARM_HELD: FROM_100},
    "a beaten arm with a promised share": {BEATEN: FROM_100, AT_LEAST: "0.2x240"},
    "a loss that a least share explains": LOSING | {AT_LEAST: "0.9x240"},
    "a loss that a most share explains": LOSING | {AT_MOST: "0.05x240"},
    "an even split and an unlucky draw": LOSING | dict.fromkeys([SHARE_A, SHARE_B], "0.5x240"),
    "a rolling change of topics": {DISPUTED: "0x100 1x10 0x130"},
    "equal arms and bad luck": {GAIN: "-150x240", GAIN_AT_MOST: "-50x240"},
    "a few stragglers": {LATE_EXPOSURES: "0+10x240", LATE_CONVERSIONS: "0+1x240", REJECTED: "0+8x240"},
    "stragglers of a daily batch": {CONVERTED: "90000x240", LATE_CONVERSIONS: "0+1x240"},
    "old counts move to another worker": {
        LATE_EXPOSURES: "90000x100 stale",
        LATE_EXPOSURES + OTHER: "_x102 90000x138",
    },
    "a crash sets a counter back": {LATE_EXPOSURES: "90000x100 89990 90000x139"},
    "a sparse topic": ORDERS_STOP | {RECORDS: "0+0.1x120 12x120", OVERDUE: "0+60x240"},
    "a catch-up": {LAG: "9000000-30000x240"},
    "a short outage": {WAITING: "0x100 1x2 0x138", UP: "1x50 0x2 1x188", STARTED: "1000x52 4000x188"},
}
CASES = [
    *(pytest.param(names.split(), series, id=names) for names, series in FIRING),
    *(pytest.param([], series, id=name) for name, series in QUIET.items()),
]


def run_case(folder, values, **checks):
    def series(name):
        job = "orts-worker-serve" if name.startswith("orts_serve_") else "orts-worker"
        return f'{name}job="{job}",instance="{1 + name.endswith(OTHER)}"}}'

    inputs = [{"series": series(name), "values": each} for name, each in values.items()]
    case = {"interval": "1m", "input_series": inputs, **checks}
    suite = {"rule_files": [str(RULES)], "evaluation_interval": "2m", "tests": [case]}
    (folder / "case.yml").write_text(yaml.safe_dump(suite))
    tool("promtool", "test", "rules", folder / "case.yml")


@pytest.mark.parametrize(("expected", "changes"), CASES)
def test_just_these_alerts_ever_fire(expected, changes, tmp_path):
    check = {
        "expr": 'group by (alertname) (last_over_time(ALERTS{alertstate="firing"}[5h]))',
        "eval_time": "200m",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in expected],
    }
    run_case(tmp_path, HEALTHY | changes, promql_expr_test=[check])


@pytest.mark.parametrize(
    ("key", "path"),
    [
        ("checkout", "checkout"),
        ("a b+c/d?e#f%20&é<x>", "a%20b%2Bc%2Fd%3Fe%23f%2520%26%C3%A9%3Cx%3E"),
        ("..", "?key=.."),
    ],
)
def test_a_link_leads_to_the_page_whatever_the_key(key, path, tmp_path):
    labels = {
        "job": "orts-worker",
        "experiment": key,
        "metric": "refunds",
        "arm": "b",
        "severity": "critical",
    }
    annotations = {
        "summary": f"b in {key} has breached the guard on refunds.",
        "page": f"http://127.0.0.1:8016/e/{path}",
    }
    expected = [{"exp_labels": labels, "exp_annotations": annotations}]
    check = {"eval_time": "4m", "alertname": "OrtsGuardBreached", "exp_alerts": expected}
    run_case(tmp_path, {BREACHED.replace('"e"', f'"{key}"'): "1x5"}, alert_rule_test=[check])


def test_every_alert_about_an_experiment_has_the_link():
    annotations = [rule["annotations"] for rule in rules() if "alert" in rule]
    assert len({each["page"] for each in annotations if "$labels.experiment" in each["summary"]}) == 1


def test_every_alert_has_a_case_that_fires_it():
    assert {name for names, _ in FIRING for name in names.split()} == set(alerts())
