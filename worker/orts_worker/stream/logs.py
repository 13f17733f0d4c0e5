"""The worker's log: plain lines on a terminal, JSON elsewhere, and little of either while all is well."""

import json
import logging
import re
import sys
from asyncio import CancelledError
from datetime import UTC, datetime
from types import TracebackType

from orts_worker.stream.vitals import server_away

log = logging.getLogger(__name__)

_OURS = "orts_worker"
# Faust's services begin their lines with this, and log under the name of our module.
_FAUST = "[^"
_REPEAT_SECONDS = 300
_MOST_KINDS = 1_000
# aiokafka logs these as trouble, but they come with a new topic, a start or a rebalance.
_ROUTINE = re.compile(
    "because it is rebalancing|generation id is not current|due to group error|Marking the coordinator dead"
    "|Group Coordinator Request failed|during auto-create|NotLeaderForPartitionError|LeaderNotAvailableError"
)
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}


def _is_ours(record: logging.LogRecord) -> bool:
    return record.name.startswith(_OURS) and not str(record.msg).startswith(_FAUST)


def _worth_telling(record: logging.LogRecord) -> bool:
    if _is_ours(record):
        return True
    text, error = str(record.msg), record.exc_info[1] if record.exc_info else None
    # Faust narrates its start, and calls a cancelled agent a crash.
    if text.startswith(_FAUST) and (record.levelno < logging.ERROR or isinstance(error, CancelledError)):
        return False
    if error is None or (isinstance(error, Exception) and server_away(error)):
        # It will be tried again. What the worker cannot get past, it logs itself.
        record.levelno, record.levelname, record.exc_info = logging.WARNING, "WARNING", None
    return record.exc_info is not None or not _ROUTINE.search(record.getMessage())


class _Repeats(logging.Filter):
    """Lets each complaint through once in a while, since in an outage it comes at every retry."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: dict[tuple[object, ...], tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        # A library words the same complaint anew for each broker and partition.
        detail = record.getMessage() if _is_ours(record) else record.exc_info and record.exc_info[0]
        kind = record.pathname, record.lineno, detail
        shown_at, repeats = self._shown.get(kind, (0.0, 0))
        if record.created < shown_at + _REPEAT_SECONDS:
            self._shown[kind] = shown_at, repeats + 1
            return False
        if len(self._shown) >= _MOST_KINDS:
            self._shown.clear()
        self._shown[kind] = record.created, 0
        if repeats:
            record.msg, record.args = f"{record.getMessage()} ({repeats:,} more like it were not shown)", None
        return True


class _Plain(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        source = "" if _is_ours(record) else f"{record.name.partition('.')[0]}: "
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        return f"{time} {record.levelname:<7} {source}{record.message.translate(_CONTROLS)}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_worker_logs() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Plain() if sys.stderr.isatty() else _Json())
    handler.addFilter(_worth_telling)
    handler.addFilter(_Repeats())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger(_OURS).setLevel(logging.INFO)
    logging.captureWarnings(True)
    sys.excepthook = _log_crash


def _log_crash(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    log.error("stopped by an unexpected error: %r", error, exc_info=(kind, error, traceback))
