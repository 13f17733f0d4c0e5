"""The worker's log: plain lines on a terminal, JSON elsewhere, and little of either while all is well."""

import json
import logging
import sys
from asyncio import CancelledError
from datetime import UTC, datetime
from types import TracebackType

from orts_worker.stream.vitals import is_outage

log = logging.getLogger(__name__)

_OURS = "orts_worker"
# Faust's services begin their lines with this, and log under the name of our module.
_FAUST = "[^"
_REPEAT_SECONDS = 300
# aiokafka reports these as trouble, but every start and every rebalance has them.
_ROUTINE = (
    "Heartbeat failed for group %s because it is rebalancing",
    "Heartbeat failed for group %s: generation id is not current",
    "OffsetCommit failed for group %s due to group",
    "Marking the coordinator dead",
    "Group Coordinator Request failed",
    "Topic %s is not available during auto-create",
)
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}


class _Libraries(logging.Filter):
    """Lets each of a library's complaints through once in a while, since it repeats them at every retry."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: dict[tuple[object, ...], tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        text, error = str(record.msg), record.exc_info[1] if record.exc_info else None
        if text.startswith(_FAUST):
            # It narrates its start, and calls a cancelled agent a crash.
            if record.levelno < logging.ERROR or isinstance(error, CancelledError):
                return False
        elif record.name.startswith(_OURS):
            return True
        elif text.startswith(_ROUTINE):
            return False
        if error is None or (isinstance(error, Exception) and is_outage(error)):
            # It will be tried again. What the worker cannot get past, it reports itself.
            record.levelno, record.levelname, record.exc_info = logging.WARNING, "WARNING", None
        kind = record.pathname, record.lineno, type(error)
        shown_at, repeats = self._shown.get(kind, (0.0, 0))
        if record.created < shown_at + _REPEAT_SECONDS:
            self._shown[kind] = shown_at, repeats + 1
            return False
        self._shown[kind] = record.created, 0
        if repeats:
            record.msg, record.args = f"{record.getMessage()} ({repeats:,} more like it were not shown)", None
        return True


class _Plain(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        source = "" if record.name.startswith(_OURS) else f"{record.name.partition('.')[0]}: "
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
    handler.addFilter(_Libraries())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger(_OURS).setLevel(logging.INFO)
    logging.captureWarnings(True)
    sys.excepthook = _log_crash


def _log_crash(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    log.error("stopped by an unexpected error: %r", error, exc_info=(kind, error, traceback))
