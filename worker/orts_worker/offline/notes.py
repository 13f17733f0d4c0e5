"""What was assumed about the files and what was left out of them, kept to be told to the user."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import polars as pl

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.phrases import counted, listed

# A row is known by one number, with its file's index above these bits and its line below.
LINE_BITS = 40
EXPERIMENTS_TOLD = 5
_PLACES_SHOWN = 5
_CAUSES_SHOWN = 20
# Leaving out more than one row in this many may well change the result.
_FEW = 100


@dataclass
class ReadingNotes:
    """Collects what the user must hear about the files. It lives for one command."""

    skip_unreadable: bool = False
    remarks: list[str] = field(default_factory=list)
    left_out: dict[str, set[int]] = field(default_factory=dict)
    # How often each placeholder id was met.
    placeholders: Counter[str] = field(default_factory=Counter)
    # The name of each table, and what its rows are called.
    _tables: list[tuple[str, str]] = field(default_factory=list)

    def first_row(self, name: str, word: str) -> int:
        """Take note of a table. Its rows are known by this number plus their line."""
        self._tables.append((name, word))
        return (len(self._tables) - 1) << LINE_BITS

    def add(self, text: str) -> None:
        if text not in self.remarks:
            self.remarks.append(text)

    def leave_out(self, frame: pl.DataFrame, where: pl.Expr, cause: str) -> pl.DataFrame:
        """The frame without those rows, which are put on record."""
        chosen = frame.lazy().select(where.fill_null(False)).collect().to_series()
        if not chosen.any():
            return frame
        self.record(frame["row"].filter(chosen).to_list(), cause)
        return frame.filter(~chosen)

    def record(self, rows: Sequence[int], cause: str) -> None:
        self.left_out.setdefault(cause, set()).update(rows)

    def readable(
        self,
        frame: pl.DataFrame,
        unread: pl.Series,
        cause: str,
        cells: pl.Series | None = None,
        advice: str = "",
    ) -> pl.DataFrame:
        """The frame without its `unread` rows, if the run may go on without them."""
        if not unread.any():
            return frame
        example, among = (
            (None, len(frame)) if cells is None else (str(cells.filter(unread)[0]), cells.count())
        )
        self.unreadable(frame["row"].filter(unread).to_list(), cause, example, among, advice)
        return frame.filter(~unread.fill_null(False))

    def unreadable(
        self, rows: Sequence[int], cause: str, example: str | None = None, among: int = _FEW, advice: str = ""
    ) -> None:
        """A cell that cannot be read may be the sign of a misread file, so by default it stops the run."""
        if self.skip_unreadable:
            self.record(rows, cause)
        elif rows:
            shown = "" if example is None else f": {example[:80]!r}"
            more = f" (and {counted(len(rows) - 1, 'more row')} like it)" if len(rows) > 1 else ""
            if len(rows) * _FEW <= among and "--" not in cause:
                advice = "leave such rows out with --skip-unreadable"
            raise InvalidInput(
                f"{self.place(rows[0])}: {cause}{shown}{more}. Correct the file"
                + f", or {advice}" * bool(advice)
            )

    def place(self, row: int) -> str:
        return self._places([row])

    def sentences(self) -> list[str]:
        """The remarks, and then the rows that were left out, by cause."""
        if self.placeholders:
            names = [name for name, _ in self.placeholders.most_common()]
            self.add(
                f"Ignored {listed(names)}, met {counted(self.placeholders.total(), 'time')}: programs write "
                "such an id when they have none, so it neither enrols nor links."
            )
        causes = sorted(
            ((cause, rows) for cause, rows in self.left_out.items() if rows), key=lambda c: -len(c[1])
        )
        if not causes:
            return self.remarks
        details = [
            f"  {counted(len(rows), 'row')}: {cause} ({self._places(sorted(rows))})"
            for cause, rows in causes[:_CAUSES_SHOWN]
        ]
        rest = [f"  and {len(causes) - _CAUSES_SHOWN:,} more causes"] if len(causes) > _CAUSES_SHOWN else []
        return [
            *self.remarks,
            f"Left out {counted(sum(len(rows) for _, rows in causes), 'row')}:",
            *details,
            *rest,
        ]

    def _places(self, rows: Sequence[int]) -> str:
        lines: dict[tuple[str, str], list[str]] = {}
        for row in rows[:_PLACES_SHOWN]:
            index, line = divmod(row, 1 << LINE_BITS)
            lines.setdefault(self._tables[index], []).append(str(line))
        places = (
            f"{name}, {word}{'s' * (len(numbers) > 1)} {', '.join(numbers)}"
            for (name, word), numbers in lines.items()
        )
        return "; ".join(places) + (", ..." if len(rows) > _PLACES_SHOWN else "")
