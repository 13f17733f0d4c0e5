"""A batch as the statistics see it."""

from msgspec import Struct

from orts_worker.bandit.tally import Tally


class Served(Struct, frozen=True, array_like=True):
    """The shares in force during a batch: their mean over time, and the range that routers may have held."""

    mean: dict[str, float]
    low: dict[str, float]
    high: dict[str, float]


class Batch(Struct, frozen=True, array_like=True):
    """`arms` holds only arms with exposures. `served` is None where our shares were not in force."""

    start: int
    arms: dict[str, Tally]
    served: Served | None = None
