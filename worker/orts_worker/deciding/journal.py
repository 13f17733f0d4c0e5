"""A model with the steps that made it, so that it can be refitted when a batch is amended or excluded."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import field

from orts_worker.counting.parts import Parts, Stored
from orts_worker.deciding.actions import Exclude
from orts_worker.deciding.batch import Batch
from orts_worker.deciding.learner import Learner
from orts_worker.deciding.metrics import MetricLearner
from orts_worker.deciding.steps import (
    Learn,
    Passed,
    Redefine,
    Screen,
    Step,
    apply_change,
    covers,
    decode_page,
    span_of,
    start_of,
    with_batches,
)
from orts_worker.messages.definitions import Definition
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.times import format_time
from orts_worker.turns import give_way

FITTED = "fitted"
EXCLUDED = "excluded"

# A checkpoint rewrites only the last page.
_STEPS_PER_PAGE = 32
# Snapshots thin out with age until they are this many pages apart. The oldest pages go in runs of as many.
_SNAPSHOT_GAP = 16
# The pages that are always kept, and the most that are kept for the sake of amendments.
_LEAST_PAGES = 64
_MOST_PAGES = 1_024


M = TypeVar("M", Learner, MetricLearner)


class JournalState(Screen):
    """What a journal stores beside its model, its full pages and its snapshots."""

    first_page: int = 0
    # For each full page, the first and the last batch start that it names.
    spans: list[tuple[int, int] | None] = field(default_factory=list)
    # Batches that start up to this time can no longer be refitted.
    frozen_until: int = -1
    # Every batch that starts before this time has closed.
    closed_until: int = 0
    # The latest batch start that any step names.
    latest: int = -1
    page: list[Step] = field(default_factory=list)


class Journal(Generic[M]):
    """Applies steps to `model` and keeps them, with snapshots that are denser towards the present.

    A refit replaces `model`, and costs at most about twice the steps since the batch that changed.
    Batches stay for at least `reach`, in event time.
    """

    def __init__(self, new: Callable[[], M], load: Callable[[bytes], M], stored: Stored, reach: int) -> None:
        self.reach = reach
        self._load: Callable[[bytes], M] = load
        self._decoded: tuple[bytes, list[Step]] = b"", []
        # The model as it is stored, until it changes.
        self._dumped: bytes | None = None
        if not stored:
            self.model: M = new()
            self._state = JournalState()
            self._pages: list[bytes] = []
            self._snapshots: dict[int, bytes] = {0: self.model.dump()}
            return
        self.model = load(stored["model"])
        state = self._state = msgspec.msgpack.decode(stored["state"], type=JournalState)
        numbers = range(state.first_page, state.first_page + len(state.spans) + 1)
        self._pages = [stored[f"page/{number}"] for number in numbers[:-1]]
        self._snapshots = {n: stored[f"snapshot/{n}"] for n in numbers if f"snapshot/{n}" in stored}

    @property
    def closed_until(self) -> int:
        return self._state.closed_until

    @property
    def exclusions(self) -> list[Exclude]:
        return self._state.exclusions

    def parts(self) -> Parts:
        self._dumped = self._dumped or self.model.dump()
        return {
            "model": self._dumped,
            "state": msgspec.msgpack.encode(self._state),
            **{f"page/{number}": page for number, page in enumerate(self._pages, self._state.first_page)},
            **{f"snapshot/{number}": snapshot for number, snapshot in self._snapshots.items()},
        }

    def mark_closed(self, until: int) -> None:
        self._state.closed_until = max(self._state.closed_until, until)

    def take(self, step: Step) -> None:
        """Apply a step that comes after all the others. A batch gets its `outcome`."""
        state = self._state
        if isinstance(step, Learn):
            self.mark_closed(step.batch.start + 1)
            step.outcome = self._apply(step)
        else:
            if state.closed_until - 1 > state.latest:
                self._append(Passed(state.closed_until - 1))
            self._apply(step)
        self._append(step)
        self._drop_old_pages()

    def preview(self, open_batches: Sequence[Batch]) -> None:
        """Show the model these batches, which have been screened. They are not kept."""
        self._dumped = None
        self.model.preview(open_batches)

    def mute(self, arm: str, until: int) -> None:
        """Learn nothing about the arm from the batches that are open and start up to `until`."""
        if until >= self.closed_until:
            self._state.mutes.append(Exclude(self.closed_until, until + 1, arm))

    def screen_as(self, other: "Journal[Any]") -> None:
        """Take over the exclusions and resets of a journal that is older than this one."""
        self._state.exclusions, self._state.mutes = list(other.exclusions), list(other._state.mutes)

    def screen(self, batch: Batch) -> Batch | None:
        return self._state.screen(batch)

    def find(self, start: int) -> Learn | None:
        """The closed batch with this start, if it is still kept."""
        return next(self.between(start, start + 1), None)

    def between(self, start: int, end: int) -> Iterator[Learn]:
        spans = zip(self._state.spans, self._pages, strict=True)
        pages: list[bytes] = [page for span, page in spans if span and start <= span[1] and span[0] < end]
        for page in (*pages, None):
            for step in self._state.page if page is None else self._steps_in(page):
                if isinstance(step, Learn) and start <= step.batch.start < end:
                    yield step

    def span(self) -> tuple[int, int] | None:
        """The first and the last start of the batches that are kept."""
        first = next(self.between(0, self._state.latest + 1), None)
        return (first.batch.start, self._state.latest) if first else None

    def amend(self, amended: Mapping[int, Learn], outcomes: Counter[str]) -> list[int]:
        """Replace, insert or (with no arms) remove closed batches, by start, and refit once.

        Brings `outcomes` up to date, and returns the starts of other batches whose outcome changed.
        """
        waiting = {start: step for start, step in amended.items() if start > self._state.frozen_until}
        if not waiting:
            return []
        self.mark_closed(max(waiting) + 1)
        steps = self._rewind(self._first_page_from(min(waiting)))
        for place, step in enumerate(steps):
            if isinstance(step, Learn) and step.batch.start in waiting:
                outcomes[step.outcome or FITTED] -= 1
                steps[place] = waiting.pop(step.batch.start)
        changed = []
        for step, outcome in self._replay(with_batches(steps, waiting)):
            # The audit log is not rewritten for an exclusion.
            excluded = any(covers(exclusion, step.batch) for exclusion in self.exclusions)
            if step.batch.start in amended:
                outcomes[outcome] += 1
                step.outcome = outcome
            elif not excluded and step.outcome not in ("", EXCLUDED, outcome):
                outcomes.update({step.outcome: -1, outcome: 1})
                step.outcome = outcome
                changed.append(step.batch.start)
        self._drop_old_pages()
        return changed

    def covered_by(self, exclusion: Exclude) -> list[int]:
        """The starts of the closed batches that an exclusion covers."""
        steps = self.between(exclusion.start, exclusion.end)
        return [step.batch.start for step in steps if covers(exclusion, step.batch)]

    def check_reach(self, exclusion: Exclude) -> None:
        if exclusion.start <= self._state.frozen_until:
            frozen = format_time(self._state.frozen_until)
            raise InvalidInput(f"the batches up to {frozen} are too old to refit; start after that time")

    def set_excluded(self, exclusion: Exclude, excluded: bool) -> None:
        """Put an exclusion in force, or take it back."""
        if (exclusion in self.exclusions) == excluded:
            return
        if excluded:
            self.exclusions.append(exclusion)
        else:
            self.exclusions.remove(exclusion)
        if covered := self.covered_by(exclusion):
            self._refit_from(min(covered))

    def restate(self, definition: Definition) -> None:
        """Refit as if the definition had held for all the batches that are kept."""
        steps = self._rewind(0)
        self.model.redefine(definition)
        self._snapshots[self._state.first_page] = self.model.dump()
        restated = [Redefine(definition) if isinstance(step, Redefine) else step for step in steps]
        deque(self._replay(restated), maxlen=0)

    def _apply(self, step: Step) -> str:
        give_way()
        self._dumped = None
        if not isinstance(step, Learn):
            apply_change(step, self.model)
            return ""
        kept = step.batch.without(step.ignored) if step.ignored else step.batch
        screened = kept and self.screen(kept)
        return (self.model.learn(screened) or FITTED) if screened else EXCLUDED

    def _refit_from(self, start: int) -> None:
        deque(self._replay(self._rewind(self._first_page_from(start))), maxlen=0)

    def _first_page_from(self, start: int) -> int:
        spans = self._state.spans
        return next((place for place, span in enumerate(spans) if span and span[1] >= start), len(spans))

    def _rewind(self, pages: int) -> list[Step]:
        """Go back to the last snapshot that rests on at most this many pages, and return the steps since."""
        state = self._state
        needed = state.first_page + pages
        self._snapshots = {number: data for number, data in self._snapshots.items() if number <= needed}
        kept = max(self._snapshots) - state.first_page
        self.model, self._dumped = self._load(self._snapshots[state.first_page + kept]), None
        steps = [step for page in self._pages[kept:] for step in decode_page(page)] + state.page
        del self._pages[kept:], state.spans[kept:]
        state.page = []
        return steps

    def _replay(self, steps: list[Step]) -> Iterator[tuple[Learn, str]]:
        """Take the steps again. Each batch is yielded with its present outcome before it is written."""
        last_page = self._state.first_page + len(self._pages) + len(steps) // _STEPS_PER_PAGE
        for step in steps:
            outcome = self._apply(step)
            if isinstance(step, Learn):
                yield step, outcome
            self._append(step, last_page)

    def _append(self, step: Step, last_page: int = 0) -> None:
        state = self._state
        state.page.append(step)
        state.latest = max(state.latest, start_of(step))
        if len(state.page) < _STEPS_PER_PAGE:
            return
        self._pages.append(msgspec.msgpack.encode(state.page))
        state.spans.append(span_of(state.page))
        state.page = []
        number = state.first_page + len(self._pages)
        last_page = max(last_page, number)
        self._snapshots = {n: data for n, data in self._snapshots.items() if _keeps_snapshot(n, last_page)}
        if _keeps_snapshot(number, last_page):
            self._snapshots[number] = self.model.dump()

    def _drop_old_pages(self) -> None:
        state = self._state
        while len(self._pages) >= _LEAST_PAGES + _SNAPSHOT_GAP:
            newest = max([span[1] for span in state.spans[:_SNAPSHOT_GAP] if span], default=-1)
            if newest >= state.latest - self.reach and len(self._pages) < _MOST_PAGES + _SNAPSHOT_GAP:
                return
            del self._pages[:_SNAPSHOT_GAP], state.spans[:_SNAPSHOT_GAP]
            state.first_page += _SNAPSHOT_GAP
            self._snapshots = {n: data for n, data in self._snapshots.items() if n >= state.first_page}
            state.frozen_until = max(state.frozen_until, newest)
            state.forget_until(state.frozen_until)

    def _steps_in(self, page: bytes) -> list[Step]:
        """Look-ups come in time order, so the page last read is kept."""
        if self._decoded[0] is not page:
            self._decoded = page, decode_page(page)
        return self._decoded[1]


def _keeps_snapshot(page: int, last_page: int) -> bool:
    """Keep the latest odd multiple of each power of two, so that gaps double with age."""
    return page % _SNAPSHOT_GAP == 0 or last_page - page < 2 * (page & -page)
