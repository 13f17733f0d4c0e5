"""Turns Kafka records into `Events`. A format is a mapping: data that says where each field lies."""

from orts_worker.messages.formats.counts import check_arm_counts
from orts_worker.messages.formats.decoder import Decoder
from orts_worker.messages.formats.event_times import EARLIEST, parse_time, parse_times
from orts_worker.messages.formats.registry import RegistryUnavailable
from orts_worker.messages.formats.setting import decoder_for, decoders_for, native_topics

__all__ = [
    "EARLIEST",
    "Decoder",
    "RegistryUnavailable",
    "check_arm_counts",
    "decoder_for",
    "decoders_for",
    "native_topics",
    "parse_time",
    "parse_times",
]
