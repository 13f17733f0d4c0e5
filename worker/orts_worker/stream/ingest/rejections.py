"""Watching what becomes of a topic's records, so that a wrong format is seen at once."""

import logging
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from orts_worker.messages.formats import Decoder, decoder_for, preset_that_reads
from orts_worker.messages.times import MILLISECOND
from orts_worker.stream.deployment.intake import Intake
from orts_worker.stream.ingest.reading import SAMPLE_RECORDS, Reading

log = logging.getLogger(__name__)

# Figures cover the present span and the one before it.
_SPAN_RECORDS, _SPAN_SECONDS = 10_000, 450
_LEAST_RECORDS = 10
_KEPT_CAUSES, _TOLD_CAUSES = 100, 5
_GUESS_SECONDS = 30


class _Cause(msgspec.Struct):
    cause: str


_decode_cause = msgspec.json.Decoder(_Cause).decode


@dataclass
class _Span:
    outcomes: Counter[str] = field(default_factory=Counter)
    causes: Counter[str] = field(default_factory=Counter)
    began: float = field(default_factory=time.monotonic)


class RejectionWatch:
    """One topic's recent outcomes. It warns once in a worker's life, when most of the topic goes unread."""

    def __init__(self, topic: str, decoder: Decoder) -> None:
        # As of the latest rejection.
        self.intake: Intake | None = None
        self._topic = topic
        self._decoder = decoder
        self._earlier, self._span = _Span(), _Span()
        self._sample: deque[Any] = deque(maxlen=SAMPLE_RECORDS)
        self._preset: str | None = None
        self._next_guess = (0.0, 0)
        self._warned = False

    def add(self, reading: Reading) -> None:
        rejected, now = reading.rejected, reading.now
        self._sample += reading.sample
        if (age := time.monotonic() - self._span.began) > 2 * _SPAN_SECONDS:
            self._earlier, self._span = _Span(), _Span()
        elif age > _SPAN_SECONDS or self._span.outcomes.total() >= _SPAN_RECORDS:
            self._earlier, self._span = self._span, _Span()
        self._span.outcomes += reading.outcomes
        if rejected:
            self._span.causes.update(_decode_cause(message).cause for message in rejected)
            self._span.causes = Counter(dict(self._span.causes.most_common(_KEPT_CAUSES)))
        recent = self._earlier.outcomes + self._span.outcomes
        mostly_unread = 2 * (recent["rejected"] + recent["other"]) > recent.total()
        if mostly_unread:
            self._guess_preset(recent, now)
        if rejected:
            self.intake = Intake(
                topic=self._topic,
                time=now,
                records=recent.total(),
                rejected=recent["rejected"],
                causes=dict((self._earlier.causes + self._span.causes).most_common(_TOLD_CAUSES)),
                preset=self._preset if mostly_unread else None,
            )
        if mostly_unread and recent.total() >= _LEAST_RECORDS and not self._warned:
            self._warn(recent)

    def _guess_preset(self, recent: Counter[str], now: int) -> None:
        """Look for a preset that does better than the format in use, now and then or with a larger sample."""
        at, sampled = self._next_guess
        if time.monotonic() < at and len(self._sample) == sampled:
            return
        self._next_guess = time.monotonic() + _GUESS_SECONDS, len(self._sample)
        values, headers = [each.value for each in self._sample], [each.headers for each in self._sample]

        def exposures(decoder: Decoder) -> int:
            events = decoder.decode(values, np.full(len(values), now // MILLISECOND), now, headers)
            return len(events.exposures) + len(events.counts)

        preset = preset_that_reads(values, now, headers)
        # Several presets take any named event for a conversion, where a mapping may skip it on purpose.
        nothing_read = not recent["accepted"] + recent["undeclared"]
        better = preset and (nothing_read or exposures(decoder_for(preset)) > exposures(self._decoder))
        self._preset = preset if better else None

    def _warn(self, recent: Counter[str]) -> None:
        """Skipping alone is no sign of trouble: most of a site's events are page views and the like."""
        if 2 * recent["rejected"] > recent.total() and self.intake:
            what = f"rejected, most often for this: {next(iter(self.intake.causes))}"
        elif self._preset:
            what = "skipped or rejected"
        else:
            return
        advice = "`orts-worker doctor` lists the commonest causes"
        if self._preset:
            advice = (
                f"The preset {self._preset} reads them: set ORTS_EVENT_FORMAT={self._topic}={self._preset}, "
                "and `orts-worker backfill KEY --since TIME` then counts those that were missed"
            )
        log.warning("most records of %s are %s. %s", self._topic, what, advice)
        self._warned = True
