"""One example of every message, by the name of its schema."""

import json
from datetime import UTC, datetime
from typing import Any

import msgspec

from orts_worker.messages import native
from orts_worker.messages.outputs import (
    Allocation,
    ArmCounts,
    ArmFigures,
    Batches,
    Change,
    ClosedBatch,
    Rejected,
)

_START = datetime(2027, 1, 4, 10, tzinfo=UTC)

EXAMPLES: dict[str, msgspec.Struct] = {
    "exposure": native.Exposure(
        experiment="checkout-button", arm="green", unit="u-17", time="2027-01-04T10:02:11Z"
    ),
    "conversion": native.Conversion(
        goal="purchase", unit="u-17", time=1799057200000, value=24.5, id="order-9"
    ),
    "link": native.Link(unit="u-17", other="customer-204", time="2027-01-04T10:04:30Z"),
    "counts": native.Counts(
        experiment="banner",
        time="2027-01-04T10:00:00Z",
        arms={"A": native.ArmTotals(20_000, 600), "B": native.ArmTotals(20_000, 640)},
    ),
    "allocation": Allocation(
        experiment="banner",
        version=1799060402000,
        time=datetime(2027, 1, 4, 11, 0, 2, tzinfo=UTC),
        shares={"A": 0.1244, "B": 0.8756},
        leader="B",
        reference="A",
        batches=Batches(fitted=1, last=_START),
        arms={
            "A": ArmFigures(exposures=20_000, conversions=600, p_best=0.1244, expected_loss=0.0701),
            "B": ArmFigures(
                exposures=20_000,
                conversions=640,
                contrast=0.0665,
                contrast_sd=0.0577,
                p_best=0.8756,
                expected_loss=0.0036,
            ),
        },
    ),
    "batch": ClosedBatch(
        experiment="banner",
        start=_START,
        outcome="fitted",
        arms={"A": ArmCounts(20_000, 600), "B": ArmCounts(20_000, 640)},
        shares={"A": 0.5, "B": 0.5},
    ),
    "change": Change(_START, "disabled B", by="dana", reason="its image is broken"),
    "rejected": Rejected(
        topic="orts.events",
        partition=2,
        offset=5120,
        cause="the field unit is missing",
        record='{"type": "exposure", "experiment": "checkout-button", "arm": "green"}',
    ),
}


def as_json(example: msgspec.Struct) -> Any:
    return json.loads(msgspec.json.encode(example))
