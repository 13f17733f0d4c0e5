"""What a user may tell us about files that do not explain themselves."""

from collections.abc import Collection
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ReadOptions:
    # (role, header). An empty header says that no column has the role.
    columns: tuple[tuple[str, str], ...] = ()
    cumulative: bool = False
    # The experiment of the rows that name none.
    experiment: str | None = None
    # The action that means an exposure.
    exposure: str | None = None
    # How to read 01/02/2024, where the file does not settle it.
    day_first: bool | None = None
    skip_unreadable: bool = False
    # A preset or a mapping file, for lines that are events as the worker would get them.
    format: str | None = None
    # Sum counts into batches of this length, in microseconds.
    batch: int | None = None
    # Keep ids as text. A replay needs only their hashes, which are smaller and sort faster.
    keep_ids: bool = False

    def among(self, declared: Collection[str]) -> "ReadOptions":
        """Where there is only one experiment, files need not name it."""
        return (
            replace(self, experiment=next(iter(declared)))
            if len(declared) == 1 and not self.experiment
            else self
        )
