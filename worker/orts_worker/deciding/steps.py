"""The steps that a journal keeps, and what each does to the statistics of a goal or a metric."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct

from orts_worker.deciding.actions import Exclude
from orts_worker.deciding.batch import Batch
from orts_worker.deciding.learner import Learner
from orts_worker.deciding.metrics import MetricLearner
from orts_worker.messages.definitions import Definition


class Learn(Struct, tag=True, array_like=True):
    """A closed batch as it was counted, whatever is excluded from it."""

    batch: Batch
    # That it was fitted, or why it was skipped, as the audit log has it. Format 1 did not record this.
    outcome: str = ""
    # Arms whose counts came from upstream although they were not being enrolled.
    ignored: list[str] = []


class Redefine(Struct, tag=True, array_like=True):
    """The experiment's definition changed."""

    definition: Definition


class SetLive(Struct, tag=True, array_like=True):
    """The arms that may get traffic changed."""

    arms: list[str]


class Forget(Struct, tag=True, array_like=True):
    """An arm was reset or purged."""

    arm: str


class RestartRules(Struct, tag=True, array_like=True):
    """The streaks of the drop and stop rules start again."""


class Pardon(Struct, tag=True, array_like=True):
    """An arm was enabled again, so a guard judges it only on batches that start after `until`."""

    arm: str
    until: int


class Passed(Struct, tag=True, array_like=True):
    """Batches up to this start had closed, the last of them empty. One that gains units goes before this."""

    start: int


Step = Learn | Redefine | SetLive | Forget | RestartRules | Pardon | Passed

decode_page = msgspec.msgpack.Decoder(list[Step]).decode


def apply_change(step: Step, model: Learner | MetricLearner) -> None:
    """Carry out any step but a batch."""
    match step, model:
        case Redefine(definition), _:
            model.redefine(definition)
        case Forget(arm), _:
            model.forget(arm)
        case SetLive(arms), Learner():
            model.set_live(arms)
        case RestartRules(), Learner():
            model.restart_rules()
        case Pardon(arm, until), MetricLearner():
            model.pardon(arm, until)


def start_of(step: Step) -> int:
    """The batch start that a step names, or -1."""
    return step.batch.start if isinstance(step, Learn) else step.start if isinstance(step, Passed) else -1


def span_of(steps: Sequence[Step]) -> tuple[int, int] | None:
    starts = [start for start in map(start_of, steps) if start >= 0]
    return (min(starts), max(starts)) if starts else None


def with_batches(steps: list[Step], inserted: Mapping[int, Learn]) -> list[Step]:
    """The steps with new batches where they would have come on time, and without the empty ones."""
    starts = sorted(inserted, reverse=True)
    merged: list[Step] = []
    for step in steps:
        while starts and starts[-1] <= start_of(step):
            merged.append(inserted[starts.pop()])
        merged.append(step)
    merged += [inserted[start] for start in reversed(starts)]
    return [Passed(s.batch.start) if isinstance(s, Learn) and not s.batch.arms else s for s in merged]


class Screen(Struct):
    """Takes the exclusions and resets in force out of a batch. Journals keep their batches as counted."""

    exclusions: list[Exclude] = []
    # What the reset of an arm takes out of the batches that were open then.
    mutes: list[Exclude] = []

    def screen(self, batch: Batch) -> Batch | None:
        """What is left of a batch, if anything."""
        if not self.exclusions and not self.mutes:
            return batch
        arms = {each.arm for each in (*self.exclusions, *self.mutes) if covers(each, batch)}
        return None if None in arms else batch.without(arms)

    def forget_until(self, time: int) -> None:
        self.exclusions = [each for each in self.exclusions if each.end > time]
        self.mutes = [each for each in self.mutes if each.end > time]


def covers(exclusion: Exclude, batch: Batch) -> bool:
    return exclusion.start <= batch.start < exclusion.end and exclusion.arm in (None, *batch.arms)
