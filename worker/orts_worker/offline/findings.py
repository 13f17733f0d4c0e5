"""What was assumed about the files and what was left out of them, kept to be told to the user."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.phrases import counted

# A row is known by one number, with its file's index above these bits and its line below.
LINE_BITS = 40
_PLACES_SHOWN = 5
_CAUSES_SHOWN = 20


@dataclass
class Findings:
    paths: Sequence[Path] = ()
    skip_unreadable: bool = False
    notes: list[str] = field(default_factory=list)
    left_out: dict[str, list[int]] = field(default_factory=dict)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def leave_out(self, frame: pl.DataFrame, where: pl.Expr, cause: str) -> pl.DataFrame:
        """The frame without those rows, which are put on record."""
        chosen = frame.select(where.fill_null(False)).to_series()
        if not chosen.any():
            return frame
        self.record(frame["row"].filter(chosen).to_list(), cause)
        return frame.filter(~chosen)

    def record(self, rows: Sequence[int], cause: str) -> None:
        self.left_out.setdefault(cause, []).extend(rows)

    def unreadable(self, rows: Sequence[int], cause: str, example: str | None = None) -> None:
        """A cell that cannot be read may be the sign of a misread file, so by default it stops the run."""
        if self.skip_unreadable:
            self.record(rows, cause)
        elif rows:
            shown = "" if example is None else f": {example[:80]!r}"
            more = f" (and {counted(len(rows) - 1, 'more row')} like it)" if len(rows) > 1 else ""
            raise InvalidInput(
                f"{self.place(rows[0])}: {cause}{shown}{more}. "
                "Correct the file, or leave such rows out with --skip-unreadable"
            )

    def place(self, row: int) -> str:
        return self._places([row])

    def sentences(self) -> list[str]:
        """The notes, and then the rows that were left out, by cause."""
        causes = sorted(
            ((cause, rows) for cause, rows in self.left_out.items() if rows), key=lambda c: -len(c[1])
        )
        if not causes:
            return self.notes
        details = [
            f"  {counted(len(rows), 'row')}: {cause} ({self._places(sorted(rows))})"
            for cause, rows in causes[:_CAUSES_SHOWN]
        ]
        rest = [f"  and {len(causes) - _CAUSES_SHOWN:,} more causes"] if len(causes) > _CAUSES_SHOWN else []
        return [
            *self.notes,
            f"Left out {counted(sum(len(rows) for _, rows in causes), 'row')}:",
            *details,
            *rest,
        ]

    def _places(self, rows: Sequence[int]) -> str:
        lines: dict[Path, list[str]] = {}
        for row in rows[:_PLACES_SHOWN]:
            index, line = divmod(row, 1 << LINE_BITS)
            lines.setdefault(self.paths[index], []).append(str(line))
        places = (
            f"{path.name}, {'row' if path.suffix.lower() in ('.parquet', '.xlsx') else 'line'}"
            f"{'s' * (len(numbers) > 1)} {', '.join(numbers)}"
            for path, numbers in lines.items()
        )
        return "; ".join(places) + (", ..." if len(rows) > _PLACES_SHOWN else "")
