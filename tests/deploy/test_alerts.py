"""Each case changes a healthy deployment's series, one sample a minute, and promtool says what fires."""

import pytest
import yaml

from tests.deploy.files import RULES, alerts, tool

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
OVERDUE = 'orts_batch_overdue_seconds{experiment="e",'
CONCLUDED = 'orts_experiment_info{experiment="e",status="concluded",'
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
    FITTED: "100+1x240",
    GAIN: "500x240",
    GAIN_AT_MOST: "600x240",
    LAG: "50x240",
    STARTED: "1000x240",
    UP: "1x240",
}
NOTHING_FITS = {FITTED: "100x240", SKIPPED: "0+1x240", CONVERTED: "3000x240"}
ORDERS_STOP = {RECORDS: "0+30x120 3600x120", SILENCE: "0x120 60+60x120", HELD: "0x120 60+60x120"}

FIRING = [
    ("OrtsBatchesSkipped", NOTHING_FITS | {UNITS: "100000+20x240"}),
    ("OrtsBatchesSkipped", NOTHING_FITS | {FITTED: "0x240", CONVERTED: "0x240"}),
    ("OrtsContrastsDrifting", {DRIFTING: "0x100 1x140"}),
    ("OrtsArmStoppedConverting", {STALLED: "0x100 1x140"}),
    ("OrtsSampleRatioMismatch", {MISMATCH: "0x100 1x140"}),
    ("OrtsLosingToEvenSplit", {GAIN: "-500x240", GAIN_AT_MOST: "-400x240"}),
    ("OrtsEventsLate", {LATE_EXPOSURES: "0+100x240"}),
    ("OrtsEventsLate", {LATE_CONVERSIONS: "0+3x240"}),
    ("OrtsBatchesNotClosing", {OVERDUE: "0+60x240"}),
    ("OrtsTopicSilent", ORDERS_STOP | {RECORDS: "0+300x120 36000x120", OVERDUE: "0+60x240"}),
    ("OrtsTopicSilent", {RECORDS: "7x240", SILENCE: "40000+60x240"}),
    ("OrtsEventsRejected", {REJECTED: "0+50x240"}),
    ("OrtsLagGrowing", {LAG: "0+5000x240"}),
    ("OrtsWorkerWaiting", {WAITING: "0x100 1x140"}),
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
    "findings about a concluded experiment": dict.fromkeys([DRIFTING, STALLED, MISMATCH, CONCLUDED], "1x240"),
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


@pytest.mark.parametrize(("expected", "changes"), CASES)
def test_just_these_alerts_ever_fire(expected, changes, tmp_path):
    series = [
        {"series": f'{name}job="orts-worker",instance="{1 + name.endswith(OTHER)}"}}', "values": values}
        for name, values in (HEALTHY | changes).items()
    ]
    check = {
        "expr": 'group by (alertname) (last_over_time(ALERTS{alertstate="firing"}[5h]))',
        "eval_time": "200m",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in expected],
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    suite = {"rule_files": [str(RULES)], "evaluation_interval": "2m", "tests": [case]}
    (tmp_path / "case.yml").write_text(yaml.safe_dump(suite))
    tool("promtool", "test", "rules", tmp_path / "case.yml")


def test_every_alert_has_a_case_that_fires_it():
    assert {name for names, _ in FIRING for name in names.split()} == set(alerts())
