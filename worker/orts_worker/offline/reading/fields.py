"""Carries the columns that `where` and `segments` name, as the fields of a native message.

The worker's own decoder then reads them, so a file gives what it would give on a topic.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from orts_worker.messages.demand import Demand
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.events import Events
from orts_worker.messages.formats import Accepted, decoder_for
from orts_worker.messages.formats.sources import parse_path
from orts_worker.messages.goals import GOAL, Where
from orts_worker.messages.times import EARLIEST
from orts_worker.offline.notes import ReadingNotes
from orts_worker.offline.reading.headers import find_header
from orts_worker.offline.reading.options import ReadOptions
from orts_worker.offline.reading.table import FIELD, InputTable
from orts_worker.offline.recording import Recording, relabelled

_decoder = cache(lambda: decoder_for("native"))


def tests_of(where: Where) -> Iterator[tuple[str, str | list[str]]]:
    for group in where if isinstance(where, list) else [where]:
        yield from group.items()


def _tests(options: ReadOptions) -> list[tuple[str, str | list[str]]]:
    return [
        test
        for each in options.demand.narrowed.values()
        for where in each.values()
        for test in tests_of(where)
    ]


def wanted_paths(options: ReadOptions) -> dict[str, str]:
    """Each path, with another header under which a file may have it: its attribute's name."""
    paths = {path: "" for path, _ in _tests(options)}
    for definition in options.declared.values():
        for name, choices in definition.attributes.items():
            paths |= dict.fromkeys(choices, name)
    return paths


def prefixes(path: str) -> list[str]:
    """A column may hold the value itself, or an object or a list that has it inside."""
    keys = re.split(r"(?<!\\)\.", path.removeprefix("."))
    return [".".join(keys[:length]) for length in range(len(keys), 0, -1)]


def field_columns(table: InputTable) -> dict[str, list[int]]:
    columns: dict[str, list[int]] = {}
    for path, name in wanted_paths(table.options).items():
        whole = prefixes(path)[0]
        choices = [(prefix, find_header(table.headers, prefix)) for prefix in prefixes(path)]
        choices += [(whole, at) for at in table.columns.get(whole, ())]
        choices += [(whole, find_header(table.headers, name))] * bool(name)
        columns |= next(({FIELD + prefix: [at]} for prefix, at in choices if at is not None), {})
    return columns


def check_present(
    tables: Sequence[InputTable], recording: Recording, options: ReadOptions, notes: ReadingNotes
) -> None:
    """A condition on a column that no file has would match nothing, and look like a result."""

    def absent(path: str) -> bool:
        return bool(tables) and not any(
            each.has(FIELD + prefix) for each in tables for prefix in prefixes(path)
        )

    for key in recording.arms().keys() & options.declared.keys():
        definition = options.declared[key]
        for name, choices in definition.attributes.items():
            if all(map(absent, choices)):
                notes.add(f"No file has a column for the attribute {name!r}, so it is missing throughout.")
        for name, metric in definition.measured.items():
            paths = [path for path, _ in tests_of(metric.where or []) if absent(path)]
            if paths and name == GOAL and not recording.only_exposures:
                raise InvalidInput(f"the `where` of {key!r} needs a column {paths[0]!r}, and no file has one")
            if paths and not recording.only_exposures:
                notes.add(f"No file has a column {paths[0]!r}, which the `where` of {name!r} tests.")


def is_compared(role: str, options: ReadOptions) -> bool:
    """Whether a condition takes the column for numbers."""
    return any(
        FIELD + prefixes(path)[0] == role and Accepted.of(words).ranges for path, words in _tests(options)
    )


def as_objects(cells: pl.DataFrame) -> pl.Series:
    """Each row's fields as one JSON object."""
    flat = cells.to_struct().struct.json_encode()
    distinct = flat.unique()
    keys = {role: parse_path(role.removeprefix(FIELD)) for role in cells.columns}
    return flat.replace_strict(distinct, [_nested(text, keys) for text in distinct], return_dtype=pl.String)


def meeting(where: Where, objects: Sequence[str | None]) -> NDArray[np.bool_]:
    groups = where if isinstance(where, list) else [where]
    inside: Where = [{_inside(path): words for path, words in group.items()} for group in groups]
    events = _probe('"type":"conversion","goal":"g"', objects, Demand(narrowed={"g": {"met": inside}}))
    met = [label for label, (goal, _) in enumerate(events.conversion_labels) if goal == "met"]
    rows = events.conversions["row"][np.isin(events.conversions["label"], met)]
    return np.isin(np.arange(len(objects)), rows)


def attributes_in(paths: Sequence[Sequence[str]], objects: Sequence[str | None]) -> list[tuple[str, ...]]:
    """For each object, the value of each attribute, which lies at the first of its paths that has one."""
    demand = Demand(attributes={"e": [list(map(_inside, choices)) for choices in paths]})
    events = _probe('"type":"exposure","experiment":"e","arm":"a"', objects, demand)
    values = [("",) * len(paths)] * len(objects)
    for row, cell in events.exposures[["row", "cell"]].tolist():
        values[row] = events.cells[cell]
    return values


def apply_demand(recording: Recording, demand: Demand) -> None:
    """Give each exposure its cell, and file each conversion under every `where` that it meets."""
    if demand.attributes:
        rows, kinds = _with_kinds(recording.exposures)
        keys = [recording.exposure_labels[label][0] for label in kinds["label"]]
        cells: list[tuple[str, ...]] = [()] * len(keys)
        for key, paths in demand.attributes.items():
            places = [place for place, own in enumerate(keys) if own == key]
            found = attributes_in(paths, kinds["fields"].gather(places).to_list()) if places else []
            for place, cell in zip(places, found, strict=True):
                cells[place] = cell
        known: dict[tuple[str, ...], int] = {}
        rows = rows.with_columns(kinds["label"].gather(rows["label"]), cell="label")
        recording.exposures, recording.cells = relabelled(rows, cells, known, "cell"), list(known)
    if demand.narrowed:
        rows, kinds = _with_kinds(recording.conversions)
        plain = [recording.conversion_labels[label] for label in kinds["label"]]
        filed: dict[tuple[str, str], int] = {}
        frames = [relabelled(rows, plain, filed)]
        for goal, by_label in demand.narrowed.items():
            places = [place for place, label in enumerate(plain) if label[0] == goal]
            for narrowed, where in by_label.items() if places else ():
                met = pl.Series(places).filter(meeting(where, kinds["fields"].gather(places).to_list()))
                chosen = rows.filter(rows["label"].cast(pl.Int64).is_in(met.implode()))
                frames.append(relabelled(chosen, [(narrowed, only) for _, only in plain], filed))
        recording.conversions, recording.conversion_labels = pl.concat(frames), list(filed)


def _with_kinds(rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The distinct pairs of a label and fields, and the rows labelled by their place among these."""
    rows = rows if "fields" in rows else rows.with_columns(fields=pl.lit(None, pl.String))
    kinds = rows.select("label", "fields").unique(maintain_order=True)
    keys = ["label", "fields"]
    rows = rows.join(kinds.with_row_index("kind"), on=keys, nulls_equal=True, maintain_order="left")
    return rows.drop(keys).rename({"kind": "label"}), kinds


def _inside(path: str) -> str:
    # Kept apart from the probe's own fields, so that a column may be called `type` or `unit`.
    return "fields." + path.removeprefix(".")


def _probe(kind: str, objects: Sequence[str | None], demand: Demand) -> Events:
    records = [f'{{{kind},"unit":"u","fields":{fields or "{}"}}}'.encode() for fields in objects]
    return _decoder().decode(records, np.full(len(records), EARLIEST // 1000), EARLIEST, demand=demand)


def _nested(flat: str, keys: Mapping[str, Sequence[str]]) -> str:
    root: dict[str, Any] = {}
    for role, value in msgspec.json.decode(flat).items():
        if isinstance(value, str) and value.startswith(("{", "[")):
            with suppress(msgspec.DecodeError, RecursionError):
                value = msgspec.json.decode(value)
        *parents, last = keys[role]
        node = root
        for key in parents:
            if not isinstance(node.get(key), dict):
                node[key] = {}
            node = node[key]
        if value is not None:
            node[last] = value
    return msgspec.json.encode(root).decode()
