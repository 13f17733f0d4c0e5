"""The event that a router sends when a unit sees its arm."""

from datetime import UTC, datetime

import msgspec

from orts_worker.client.assignment import Unit, unit_text
from orts_worker.messages.times import format_time, from_datetime


def exposure(experiment: str, unit: Unit, arm: str, *, time: datetime | None = None) -> bytes:
    """The JSON to produce to an event topic. `time` is now unless given, and UTC unless it has a zone."""
    moment = format_time(from_datetime(time or datetime.now(UTC)))
    return msgspec.json.encode(
        {"type": "exposure", "experiment": experiment, "arm": arm, "unit": unit_text(unit), "time": moment}
    )
