"""Bringing an exported experiment into a shard, in steps between which the shard does its other work."""

from collections.abc import Mapping
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from orts_worker.counting.parts import Parts, Stored, under, within
from orts_worker.counting.table import Table
from orts_worker.counting.transfer import begin_import, continue_import, holds_rows
from orts_worker.deciding.actions import Disable, Enable
from orts_worker.engine import format_1
from orts_worker.engine.head import IMPORT, folder_of, of_kind
from orts_worker.engine.log.records import Import, ImportedRows
from orts_worker.engine.scheduler import Scheduler
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.times import MINUTE, SECOND

_ABANDONED_AFTER = 10 * MINUTE
# With no command to drive it, an import takes steps no closer than this, so the shard keeps up with its log.
_REST = SECOND // 2


class _Progress(Struct):
    experiment: str
    # The log's time when rows last came or were counted.
    moved_at: int
    # Whether its command has come. Until then it has changed nothing.
    begun: bool = False
    # The arms that were disabled while its rows came. The export does not undo that.
    disabled: list[str] = []


class Imports:
    """Holds each import's rows from their arrival until they have been counted.

    They keep their stored names all that time, so no checkpoint writes more than a step's worth.
    """

    def __init__(self, scheduler: Scheduler, folders: Mapping[str, Stored]) -> None:
        self._scheduler, self._head = scheduler, scheduler.head
        self._progress: dict[str, _Progress] = {}
        self._rows: dict[str, dict[str, Table]] = {}
        self._ended: list[str] = []
        for run, stored in of_kind(IMPORT, folders).items():
            self._progress[run] = msgspec.msgpack.decode(stored["progress"], type=_Progress)
            self._rows[run] = {name: Table.load(data) for name, data in within("rows", stored).items()}

    @property
    def counting(self) -> bool:
        """Whether any experiment still lacks some of its rows."""
        return any(progress.begun for progress in self._progress.values())

    def take_changes(self) -> dict[str, Parts]:
        folders: dict[str, Parts] = {folder_of(run, IMPORT): {} for run in self._ended}
        for run, progress in self._progress.items():
            own: Parts = {"progress": msgspec.msgpack.encode(progress)}
            folders[folder_of(run, IMPORT)] = own | under("rows", self._rows[run])
        self._ended = []
        return folders

    def receive(self, rows: ImportedRows) -> None:
        self._progress.setdefault(rows.run, _Progress(rows.experiment, 0)).moved_at = self._head.now
        self._rows.setdefault(rows.run, {})[rows.name] = Table.load(rows.data)

    def note(self, key: str, action: Disable | Enable) -> None:
        """Hear of a command that was carried out on an experiment which an import is about to replace."""
        for progress in self._progress.values():
            if progress.experiment == key and not progress.begun:
                others = [arm for arm in progress.disabled if arm != action.arm]
                progress.disabled = others + [action.arm] * isinstance(action, Disable)

    def begin(self, key: str, action: Import) -> None:
        """Put the export in place of any experiment with the key, and take the first step."""
        scheduler, head, run = self._scheduler, self._head, action.run or key
        rows = self._rows.get(run, {}) if action.run else {}
        if len(rows) != action.sent_ahead:
            raise InvalidInput("nothing was done: the import stood still for too long; run it again")
        parts = format_1.upgrade_export(key, action.parts)
        if counting := within("counting", parts):
            rows |= {name: Table.load(data) for name, data in parts.items() if holds_rows(name)}
            same_topics = list(action.end.offsets)
            begin_import(
                scheduler.join, key, counting["state"], rows, same_topics, action.other_ids, head.watermark
            )
        scheduler.replace(key, experiment := scheduler.open(key, within("experiment", parts)))
        state = experiment.state
        state.declaration = replace(state.declaration, born=action.born)
        state.awaits_backfill, state.held_until = action.awaits_backfill and bool(counting), None
        state.missing_from = action.end if action.awaits_backfill else None
        head.revisions[key] = max(head.revisions.get(key, -1), action.revision)
        head.version = max(head.version, state.published.version)
        for arm in self._progress[run].disabled if run in self._progress else ():
            # The export may lack the arm, or have no other.
            with suppress(InvalidInput):
                experiment.carry_out(Disable(arm), head.now, head.now)
        self.drop_needless()
        if counting:
            self._progress[run], self._rows[run] = _Progress(key, head.now, begun=True), rows
            state.importing = True
            self.step(key)

    def step(self, key: str) -> None:
        """Count some more of an experiment's rows, if any are waiting."""
        for run in self._begun():
            if (progress := self._progress[run]).experiment == key:
                experiment, progress.moved_at = self._scheduler.visit(key), self._head.now
                continue_import(self._scheduler.join, key, self._rows[run])
                if not self._rows[run]:
                    experiment.end_import(self._head.now)
                    self._end(run)

    def finish(self, key: str) -> None:
        while self._scheduler.experiments[key].state.importing:
            self.step(key)

    def step_if_rested(self) -> None:
        """Take a step unasked, so that an import ends even if the command that began it has died."""
        begun = [self._progress[run] for run in self._begun()]
        if begun and all(self._head.now >= progress.moved_at + _REST for progress in begun):
            self.step(begun[0].experiment)

    def end_catch_ups(self) -> None:
        """End the catch-up of each import that is whole, once the shard has read all that its export had."""
        join, watermark = self._scheduler.join, self._head.watermark
        for key in sorted(join.catching_up):
            if self._scheduler.experiments[key].state.incomplete:
                continue
            coverage, read = join.enrolments[key].coverage, watermark.read()
            if coverage.is_caught_up(watermark.subscribed, read, watermark.time or 0):
                self._scheduler.count()
                self._scheduler.visit(key)
                join.end_catch_up(key, read)

    def drop_needless(self) -> None:
        """Let go of the rows whose command never came, or whose experiment has been reset or replaced."""
        for run, progress in list(self._progress.items()):
            experiment = self._scheduler.experiments.get(progress.experiment)
            awaited = self._head.now <= progress.moved_at + _ABANDONED_AFTER
            if not (experiment and experiment.state.importing if progress.begun else awaited):
                self._end(run)

    def _begun(self) -> list[str]:
        return sorted(run for run, progress in self._progress.items() if progress.begun)

    def _end(self, run: str) -> None:
        del self._progress[run], self._rows[run]
        self._ended.append(run)


def split_import(key: str, action: Import, run: str) -> tuple[list[ImportedRows], Import]:
    """The records that carry an import's rows, and the action with the rest, which must follow them."""
    rows = [ImportedRows(key, run, name, data) for name, data in action.parts.items() if holds_rows(name)]
    rest = {name: data for name, data in action.parts.items() if not holds_rows(name)}
    return rows, replace(action, parts=rest, run=run, sent_ahead=len(rows))
