"""A shop that a default decider steers, with a guard on its refunds. `benchmarks.guards` runs its stories."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from orts_worker.bandit.tally import Tally
from orts_worker.counting.batch_tallies import BatchTallies
from orts_worker.deciding.batch import Batch
from orts_worker.deciding.decider import Decider
from orts_worker.messages.definitions import Definition
from orts_worker.messages.goals import GOAL, Metric
from orts_worker.messages.times import HOUR

ARMS = ("control", "leader", "other")
MARGIN = 0.1
SEED = 2027
_SALES, _REFUNDS = 0.04, 0.01
_OPEN_HOURS = 25


@dataclass(frozen=True)
class Story:
    """Each arm's multiples of the usual sales and refunds, for each unit, before and from hour `turn`."""

    sales: tuple[float, ...] = (1, 1.2, 1)
    refunds: tuple[float, ...] = (1, 1, 1)
    turn: int = 0
    # These multiply the two above.
    later_sales: tuple[float, ...] | float = 1
    later_refunds: tuple[float, ...] | float = 1
    traffic: int = 10_000
    # The log of how far the level swings each day.
    cycle: float = 0.0
    hours: int = 400


def batch(hour: int, rows: np.ndarray) -> Batch:
    tallies = {arm: Tally(*row) for arm, row in zip(ARMS, rows.tolist(), strict=False) if row[0]}
    return Batch(hour * HOUR, tallies)


class Shop:
    """Serves the decider's shares. Only buyers are refunded, and batches are whole while still open."""

    def __init__(
        self, story: Story, rng: np.random.Generator, guards: Sequence[float | None] = (MARGIN,)
    ) -> None:
        metrics = {f"m{n}": Metric(goal="refund", better="lower", guard=g) for n, g in enumerate(guards)}
        definition = Definition(arms=ARMS[: len(story.sales)], goal="order", metrics=metrics)
        self.decider = Decider("shop", definition, {}, steers=True)
        self.decider.decide(0, 0)
        self._story, self._rng, self._phase = story, rng, rng.random()
        self._open: list[list[BatchTallies]] = []

    def count(self, hour: int) -> None:
        story, rng = self._story, self._rng
        sales, refunds = _SALES * np.array(story.sales), _REFUNDS * np.array(story.refunds)
        if hour >= story.turn:
            sales, refunds = sales * story.later_sales, refunds * story.later_refunds
        level = np.exp(story.cycle * np.sin(2 * np.pi * (hour / 24 + self._phase)))
        units = rng.multinomial(story.traffic, list(self.decider.state.shares.values()))
        sold = rng.binomial(units, sales * level)
        hits = {name: rng.binomial(sold, refunds / sales) for name in self.decider.definition.metrics}
        start, end = hour * HOUR, (hour + 1) * HOUR
        arms = {
            name: batch(hour, np.column_stack([units, n])).arms for name, n in (hits | {GOAL: sold}).items()
        }
        self._open.append([BatchTallies(start=start, end=end, arms=arms[name], metric=name) for name in arms])

    def decide(self, hour: int) -> None:
        now = (hour + 1) * HOUR
        if len(self._open) > _OPEN_HOURS:
            self.decider.learn(self._open.pop(0), now)
        self.decider.preview([tallies for period in self._open for tallies in period], now)
        self.decider.decide(hour + 1, now)


def play(story: Story, rng: np.random.Generator) -> tuple[float, float, float]:
    """Hours from the turn until an arm is reported as breached and until one is disabled, and hours held."""
    shop, breached, held = Shop(story, rng), np.inf, 0
    steering = shop.decider.state.steering
    for hour in range(story.turn + story.hours):
        shop.count(hour)
        shop.decide(hour)
        held += bool(steering.held)
        if steering.breached or any(review.shown for review in steering.reviews.values()):
            breached = min(breached, hour + 1 - story.turn)
        if steering.breached:
            return breached, hour + 1 - story.turn, held
    return breached, np.inf, held


_PAIR = Story((1, 1), (1, 1))
HARMS = {
    **{
        f"1.5 times the refunds from hour {turn}, in a leader that sells {lead:.0%} more": Story(
            (1, 1 + lead, 1), turn=turn, later_refunds=(1, 1.5, 1), hours=150
        )
        for lead in (0.05, 0.1, 0.2, 0.5)
        for turn in (0, 100)
    },
    "20% more sales and refunds": Story(later_refunds=(1, 1.2, 1)),
    "1.4 times the refunds, at 15 sales an hour in each arm": replace(
        _PAIR, later_refunds=(1, 1.4), traffic=750, hours=1_500
    ),
    "sales and refunds both rise by half at hour 20, under a daily cycle": replace(
        _PAIR, turn=20, later_sales=(1, 1.5), later_refunds=(1, 1.5), traffic=30_000, cycle=0.3, hours=50
    ),
    "no harm, in a leader that sells 20% more": Story(hours=150),
}


def steered(runs: int = 40) -> Iterator[str]:
    yield f"While the worker steers with its defaults, over {runs} runs: median and most hours"
    for name, story in HARMS.items():
        rng = np.random.default_rng(SEED)
        breached, disabled, held = np.array([play(story, rng) for _ in range(runs)]).T
        yield (
            f"  {name}: breached {np.median(breached):g}, {breached.max():g}; "
            f"disabled {np.median(disabled):g}, {disabled.max():g}; mean hours held {held.mean():.1f}"
        )


def slumps(runs: int = 40) -> Iterator[str]:
    yield f"Of {runs} runs of 300 hours beside a partly broken reference, under a daily cycle, those in which"
    yield "a healthy arm was disabled, and the mean hours for which it was held"
    for left in 0.5, 0.75, 0.8, 0.85:
        for turn in 0, 2, 5, 100:
            rng, broken = np.random.default_rng([SEED, turn]), (left, 1)
            story = Story((1, 1), (1, 1), turn, broken, broken, cycle=0.3, hours=300)
            _, disabled, held = np.array([play(story, rng) for _ in range(runs)]).T
            yield f"  at {left:.0%} from hour {turn}: {np.isfinite(disabled).sum()}, {held.mean():.0f}"
