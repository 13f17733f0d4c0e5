"""Turns Kafka records into `Events`. A format is a mapping: data that says where each field lies."""

from orts_worker.messages.formats.conditions import Accepted
from orts_worker.messages.formats.counts import check_arm_counts
from orts_worker.messages.formats.decoder import Decoder, RecordColumns
from orts_worker.messages.formats.event_times import parse_time, parse_times
from orts_worker.messages.formats.registry import RegistryUnavailable
from orts_worker.messages.formats.setting import (
    decoder_for,
    decoders_for,
    mapping_files,
    native_topics,
    preset_that_reads,
)
from orts_worker.messages.formats.wants import attribute_values, check_path, check_where

__all__ = [
    "Accepted",
    "Decoder",
    "RecordColumns",
    "RegistryUnavailable",
    "attribute_values",
    "check_arm_counts",
    "check_path",
    "check_where",
    "decoder_for",
    "decoders_for",
    "mapping_files",
    "native_topics",
    "parse_time",
    "parse_times",
    "preset_that_reads",
]
