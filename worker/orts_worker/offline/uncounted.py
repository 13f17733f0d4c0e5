"""Tells which conversions did not count, from the engine's counters. A wrong window or id shows up here."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import polars as pl

from orts_worker.messages.definitions import Definition
from orts_worker.messages.events import hash_ids
from orts_worker.messages.outputs import Allocation
from orts_worker.messages.phrases import counted, listed
from orts_worker.offline.notes import EXPERIMENTS_TOLD, ReadingNotes
from orts_worker.offline.reading.files import lines_of, read_files
from orts_worker.offline.reading.options import ReadOptions
from orts_worker.offline.recording import Recording


def note_uncounted(
    recording: Recording,
    definitions: Mapping[str, Definition],
    allocations: Mapping[str, Allocation],
    notes: ReadingNotes,
) -> None:
    joined = {key: each for key, each in definitions.items() if each.input == "events"}
    goals = sorted({goal for goal, _ in recording.conversion_labels if goal.isprintable()})
    labels = {goal for goal, _ in recording.conversion_labels}
    metrics = [metric for each in joined.values() for metric in each.measured.values()]
    if narrowed := sorted({each.goal or "" for each in metrics if each.where and each.label not in labels}):
        notes.add(f"No conversion of {listed(narrowed)} meets a `where` that is declared for it.")
    if unmet := sorted({each.goal or "" for each in metrics if not each.where}.difference(goals)):
        notes.add(
            f"No conversion has the goal {listed(unmet)}."
            + (f" The files have {listed(goals)}." if goals else "")
        )
    if recording.conversions["value"].sum() and any(each.reward != "value" for each in joined.values()):
        notes.add(
            "The conversions have values, which the reward ignores. To weigh them, give --reward value."
        )
    counters = {key: allocations[key].events for key in joined if allocations[key].events.conversions}
    for key, events in list(counters.items())[:EXPERIMENTS_TOLD]:
        before, after = events.conversions_before_exposure, events.conversions_after_window
        outside = (
            f"{before + after:,} fell outside the window ({before:,} before the unit's first exposure, "
            f"{after:,} too long after it) and "
        )
        notes.add(
            (f"{key!r}: of" if len(joined) > 1 else "Of")
            + f" {counted(events.conversions, 'conversion')}, {outside * (recording.dating != 'none')}"
            f"{events.conversions_without_exposure:,} had no exposure to match."
        )
    if len(counters) > EXPERIMENTS_TOLD:
        notes.add("With --json, `events` has the same for every experiment.")
    if counters and all(each.conversions_without_exposure == each.conversions for each in counters.values()):
        _note_unmatched(recording, notes)


def _note_unmatched(recording: Recording, notes: ReadingNotes) -> None:
    """A conversion has no exposure if its id has none, but also if it is over a window before it."""
    exposed = recording.conversions["unit"].is_in(recording.exposures["unit"].implode()).any()
    # Links and accounts may join ids that differ.
    joined = len(recording.links) or any("account" in frame.columns for frame in recording.frames)
    if not exposed:
        notes.add("See that exposures and conversions spell a unit alike: 0042 is not 42.")
    if (exposed or joined) and recording.dating != "none":
        notes.add(
            "A conversion over a `window` before its unit's exposure matches none. "
            "See that both have the same clock and time zone."
        )


def note_distrusted(
    hashes: Collection[int],
    recording: Recording,
    paths: Sequence[Path],
    options: ReadOptions,
    notes: ReadingNotes,
) -> None:
    """Name the ids that are linked too widely. Only hashes were kept, so the files are read again."""
    wanted = pl.Series(list(hashes), dtype=pl.UInt64).implode()
    if options.format:
        rows = _first_rows(recording, wanted)
        runs = lines_of(paths, options, ReadingNotes())
        lines = [line for run in runs for row, line in zip(*run, strict=True) if row in rows]
        texts = pl.Series([text for line in lines for text in _texts_in(line)], dtype=pl.String)
        names = texts.filter(pl.Series(hash_ids(texts.to_list())).is_in(wanted))
    else:
        links = read_files(paths, replace(options, keep_ids=True), ReadingNotes()).links
        texts = pl.concat([links["unit"], links["other"]])
        names = texts.filter(texts.hash().is_in(wanted))
    notes.add(
        f"Distrusted {counted(len(hashes), 'id')} as linked to too many others to be one person: "
        f"{listed(sorted(names.unique()))}."
    )


def _first_rows(recording: Recording, ids: pl.Series) -> set[int]:
    return {
        row
        for frame in recording.frames
        for column in {"unit", "other", "account"}.intersection(frame.columns)
        for row in frame.filter(pl.col(column).is_in(ids)).unique(column)["row"]
    }


def _texts_in(line: bytes) -> list[str]:
    """Every string and whole number in a line of JSON, and in any JSON inside its strings."""
    texts = []
    for token in re.findall(rb'"(?:[^"\\]|\\.)*"|-?[0-9]+', line):
        with suppress(msgspec.DecodeError, UnicodeError):
            texts.append(text := str(msgspec.json.decode(token)))
            texts += _texts_in(text.encode()) if text.startswith("{") else []
    return texts
