"""The experiments of a replay: those declared, or else what the files suggest."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import polars as pl
from msgspec.structs import replace

from orts_worker.messages.definitions import Definition
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.goals import GOAL, Metric, Reward
from orts_worker.messages.limits import CONTROL_CHARACTER, MAX_ARMS, MAX_EXPERIMENTS
from orts_worker.messages.phrases import counted, listed
from orts_worker.messages.times import DAY, HOUR, format_duration
from orts_worker.offline.notes import EXPERIMENTS_TOLD, ReadingNotes
from orts_worker.offline.reading.headers import plain
from orts_worker.offline.reading.options import UNNAMED_GOAL, as_events
from orts_worker.offline.recording import Recording, usual_batch

_CONVERSIONS_PER_BATCH = 4
# More arms than this have ids for names, which may well differ only in case.
_MOST_NAMED_ARMS = 100
_BLANKS = {"NULL", "null", "N/A", "NA", "NaN", "nan", "#N/A", "\\N", "undefined"}
_CONTROL = re.compile(r"(?i)(?<![a-z])(control|ctrl|baseline|original)(?![a-z])")


@dataclass(frozen=True)
class Overrides:
    """Settings from the command line, which beat both the experiments file and the inference."""

    batch: str | None = None
    window: str | None = None
    goal: str | None = None
    reward: Reward | None = None

    def __post_init__(self) -> None:
        # Fail before the files are read.
        self.apply(Definition(arms=("any",), input="counts"))

    def apply(self, definition: Definition) -> Definition:
        changes = {name: value for name, value in vars(self).items() if value is not None}
        if definition.input == "counts":
            changes.pop("goal", None)
        if self.reward == "conversion":
            changes |= {"cap": None, "subtract": None}
        return replace(definition, **changes)


def infer_experiments(
    recording: Recording, overrides: Overrides, notes: ReadingNotes
) -> dict[str, Definition]:
    arms = recording.arms()
    if len(arms) > MAX_EXPERIMENTS:
        raise InvalidInput(f"{len(arms):,} experiments are more than the limit of {MAX_EXPERIMENTS:,}")
    counted_upstream = _counted_upstream(recording)
    batch = format_duration(_batch_length(recording))
    goals = _goals_by_experiment(recording)
    # Most conversions name no experiment, and there may be thousands of goals to rank.
    shared_goal = cache(lambda: _goal(goals[""], overrides, notes))
    for alike in _lookalikes(arms):
        notes.add(f"{listed(alike)} are spelled differently, so they are different experiments.")
    definitions = {}
    for key in sorted(arms):
        _check_arms(key, arms[key])
        settings = counted_upstream.get(key) or {
            "batch": batch,
            "goal": _goal(goals[""] + goals[key], overrides, notes) if goals[key] else shared_goal(),
        }
        definitions[key] = overrides.apply(Definition(arms=_reference_first(arms[key]), **settings))
    _tell(definitions, recording, notes)
    _check_values(recording, definitions, notes)
    return definitions


def _check_arms(key: str, arms: set[str]) -> None:
    """Undeclared names are taken for arms only if they can hardly be anything else."""
    if len(arms) > MAX_ARMS:
        raise InvalidInput(
            f"{key!r} would have {len(arms):,} arms, and the limit is {MAX_ARMS:,}; "
            "name the right column with --column arm=HEADER"
        )
    declare = "declare the arms with --experiments"
    for name in filter(CONTROL_CHARACTER.search, [key, *arms]):
        raise InvalidInput(f"the name {name!r} has a control character; {declare}")
    if blanks := sorted(arms & _BLANKS):
        raise InvalidInput(f"{listed(blanks)} may mean no arm; empty those cells, or if it is one, {declare}")
    for alike in _lookalikes(arms) if len(arms) <= _MOST_NAMED_ARMS else ():
        raise InvalidInput(
            f"{listed(alike)} may be one arm; spell them alike, or {declare} and any `aliases`"
        )


def select_experiments(
    declared: Mapping[str, Definition], recording: Recording, overrides: Overrides, notes: ReadingNotes
) -> dict[str, Definition]:
    """The declared experiments that the files have rows for, each with the input that the files give it."""
    present, counted_upstream = recording.arms(), _counted_upstream(recording)
    declared_among(present, declared, notes)
    if absent := [key for key in declared if key not in present]:
        notes.add(f"The files have no rows for {listed(absent)}.")
    definitions = {}
    for key, definition in declared.items():
        if key in counted_upstream:
            definitions[key] = overrides.apply(_as_counts(definition))
        elif key in present:
            definitions[key] = overrides.apply(as_events(definition))
    _check_values(recording, definitions, notes)
    return definitions


def _as_counts(definition: Definition) -> Definition:
    """What picks or weighs single events has been done by the time that they are counts."""
    done: dict[str, Any] = dict.fromkeys(("cap", "where", "subtract"))
    metrics = {name: replace(metric, **done) for name, metric in definition.metrics.items()}
    return replace(definition, input="counts", metrics=metrics, **done)


def _check_values(recording: Recording, definitions: Mapping[str, Definition], notes: ReadingNotes) -> None:
    summed = {
        batch.experiment
        for batch in recording.counts
        if any(each.value_sum is not None for each in batch.arms.values())
    }
    has_values = bool(recording.conversions["value"].sum())
    for key, definition in definitions.items():
        if definition.reward != "value":
            continue
        if definition.input == "counts" and key not in summed:
            raise InvalidInput(
                f"{key!r} has the value as its reward, so its counts need value_sum and value_sum_squares: "
                "a total alone does not say how much units differ"
            )
        if definition.input == "events" and not has_values:
            notes.add(f"{key!r} needs values, and there are none. Try --column value=HEADER.")


def declared_among(present: Collection[str], declared: Collection[str], notes: ReadingNotes) -> list[str]:
    known = [key for key in present if key in declared]
    if not known:
        raise InvalidInput(
            f"the files have rows for {listed(list(present))}, "
            f"but the experiments are {listed(list(declared))} "
            "(--experiment names that of files without an experiment column)"
        )
    if others := [key for key in present if key not in declared]:
        notes.add(f"The rows of {listed(others)} do not count: no such experiment is declared.")
    return known


def _counted_upstream(recording: Recording) -> dict[str, dict[str, Any]]:
    """The settings of each experiment that comes as counts."""
    times: dict[str, list[int]] = defaultdict(list)
    # For the goal and each metric, whether each of its counts with conversions has values.
    valued: dict[str, dict[str, set[bool]]] = defaultdict(lambda: defaultdict(set))
    attributes: dict[str, dict[str, str]] = defaultdict(dict)
    for batch in recording.counts:
        times[batch.experiment].append(batch.time)
        for name, arms in {GOAL: batch.arms, **batch.metrics}.items():
            valued[batch.experiment][name] |= {
                each.value_sum is not None for each in arms.values() if each.conversions
            }
        for segment in batch.segments:
            attributes[batch.experiment] |= segment.when
    rewards: dict[str, dict[str, Reward]] = {
        key: {name: "value" if found == {True} else "conversion" for name, found in by_name.items()}
        for key, by_name in valued.items()
    }
    if both := [key for key, _ in recording.exposure_labels if key in times]:
        raise InvalidInput(f"{both[0]!r} comes both as events and as counts; replay one of them")
    return {
        key: {
            "input": "counts",
            "batch": format_duration(DAY if all(time % DAY == 0 for time in times[key]) else HOUR),
            "reward": rewards[key][GOAL],
            "metrics": {name: Metric(reward=reward) for name, reward in rewards[key].items() if name != GOAL},
            "segments": list(attributes[key]),
        }
        for key in times
    }


def _batch_length(recording: Recording) -> int:
    """Hours without a conversion would be skipped, so thin traffic gets days."""
    span = recording.end - recording.start
    thin = span > 2 * DAY and len(recording.conversions) < _CONVERSIONS_PER_BATCH * span / HOUR
    return DAY if thin else usual_batch(recording.exposures["time"])


def _goals_by_experiment(recording: Recording) -> dict[str, Counter[str]]:
    goals: dict[str, Counter[str]] = defaultdict(Counter)
    for label, number in recording.conversions.group_by("label").agg(pl.len()).rows():
        goal, experiment = recording.conversion_labels[label]
        if goal:
            goals[experiment][goal] += number
    return goals


def _goal(goals: Counter[str], overrides: Overrides, notes: ReadingNotes) -> str:
    commonest = sorted(goals, key=lambda goal: (-goals[goal], goal))
    if len(commonest) > 1 and overrides.goal is None:
        notes.add(f"Took the commonest of the goals {listed(commonest)}. Choose another with --goal.")
    return commonest[0] if commonest else UNNAMED_GOAL


def _in_natural_order(names: Iterable[str]) -> list[str]:
    """The order of the rows must not matter, and arm 2 comes before arm 10."""
    return sorted(
        names, key=lambda name: (re.sub("[0-9]+", lambda digits: digits[0].zfill(24), name.casefold()), name)
    )


def _reference_first(arms: Iterable[str]) -> tuple[str, ...]:
    return tuple(
        sorted(_in_natural_order(arms), key=lambda arm: (plain(arm) != "control", not _CONTROL.search(arm)))
    )


def _lookalikes(names: Iterable[str]) -> list[list[str]]:
    spellings = defaultdict(list)
    for name in _in_natural_order(names):
        spellings[unicodedata.normalize("NFKC", name).casefold().strip(" .")].append(name)
    return [alike for alike in spellings.values() if len(alike) > 1]


def _tell(definitions: Mapping[str, Definition], recording: Recording, notes: ReadingNotes) -> None:
    notes.add(
        f"With no experiments file, assumed {counted(len(definitions), 'experiment')} with default settings."
    )
    for key, definition in list(definitions.items())[:EXPERIMENTS_TOLD]:
        rules = (
            f"each period is a batch and the reward is the {definition.reward}"
            if definition.input == "counts"
            else f"goal {definition.goal!r}"
            + f", batch {definition.batch}, window {definition.window}" * (recording.dating != "none")
        )
        notes.add(
            f"{key!r}: {counted(len(definition.arms), 'arm')}, reference {definition.arms[0]!r}; {rules}."
        )
    if len(definitions) > EXPERIMENTS_TOLD:
        notes.add("Likewise the rest: the reference is the arm called control, or else the first by name.")
