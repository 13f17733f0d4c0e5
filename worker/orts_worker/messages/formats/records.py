"""Parsed records, from which a mapping's sources are read as columns."""

from collections.abc import Sequence
from operator import attrgetter, methodcaller
from typing import Any, TypeAlias

import numpy as np

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.formats.columns import (
    Integers,
    Mask,
    Objects,
    all_text,
    attempt,
    by_type,
    factorize,
    is_blank,
    objects,
)
from orts_worker.messages.formats.layout import Layout
from orts_worker.messages.formats.mapping import Condition, Test
from orts_worker.messages.formats.parsing import parse_object
from orts_worker.messages.formats.sources import Constant, Field, First, Header, Join, Keys, Source

Headers: TypeAlias = Sequence[Sequence[tuple[str, bytes | None]] | None]

# Past this a float no longer names one whole number.
_EXACT = 2**53


class Records:
    """Each method reads only the rows that it is given, so other traffic costs little."""

    def __init__(self, layout: Layout, structs: list[Any], headers: Headers | None) -> None:
        self._layout = layout
        self._count = len(structs)
        self._headers = headers
        self._header_tables: Objects | None = None
        # The objects at each path, or None where no record has one.
        self._objects: dict[Keys, Objects | None] = {(): objects(structs, len(structs))}
        self._tested: dict[Source, tuple[Integers, list[str]]] = {}
        # Why the JSON in a string could not be parsed, by path and row.
        self._broken: dict[Keys, dict[int, str]] = {}

    def read(self, source: Source, rows: Integers) -> Objects:
        """The source's value in each row, with None where it is absent."""
        match source:
            case Field(keys):
                return self._field(keys, rows)
            case First(parts):
                return self._first(parts, rows)
            case Header(name):
                return self._header(name, rows)
            case Join(parts):
                return self._join(parts, rows)
            case Constant(text):
                return objects([text], 1).repeat(len(rows))

    def matching(self, condition: Condition) -> Mask:
        found = np.zeros(self._count, bool)
        for group in condition:
            passing = ~found
            for test in group:
                if passing.any():
                    passing &= self._passing(test)
            found |= passing
        return found

    def broken_at(self, keys: Keys) -> dict[int, str]:
        self._objects_at(keys)
        return self._broken.get(keys, {})

    def _passing(self, test: Test) -> Mask:
        if test.source not in self._tested:
            column = self.read(test.source, np.arange(self._count))
            self._tested[test.source] = factorize(as_text(column, booleans=True)[0], self._count)
        places, texts = self._tested[test.source]
        return np.fromiter(map(test.passes, texts), bool, len(texts))[places]

    def _field(self, keys: Keys, rows: Integers) -> Objects:
        parents = self._objects_at(keys[:-1])
        if parents is None:
            return np.empty(len(rows), object)
        getter = attrgetter(self._layout.at(keys[:-1]).attributes[keys[-1]])
        return objects(map(getter, parents[rows].tolist()), len(rows))

    def _first(self, parts: Sequence[Source], rows: Integers) -> Objects:
        column = self.read(parts[0], rows)
        if len(parts) > 1 and (blank := is_blank(column)).any():
            column[blank] = self._first(parts[1:], rows[blank])
        return column

    def _join(self, parts: Sequence[Source], rows: Integers) -> Objects:
        texts = [objects(as_text(self.read(part, rows))[0], len(rows)) for part in parts]
        whole = np.logical_and.reduce([text.astype(bool) for text in texts])
        column = np.empty(len(rows), object)
        # The unit separator is in no real id, so ("a", "bc") and ("ab", "c") stay apart.
        joined = map("\x1f".join, zip(*(text[whole].tolist() for text in texts), strict=True))
        column[whole] = objects(joined, int(whole.sum()))
        return column

    def _header(self, name: str, rows: Integers) -> Objects:
        if not self._headers or not any(self._headers):
            return np.empty(len(rows), object)
        if self._header_tables is None:
            self._header_tables = objects(attempt(dict, self._headers, lambda _: {}), self._count)
        column = objects(map(methodcaller("get", name), self._header_tables[rows].tolist()), len(rows))
        present = column.astype(bool)
        texts = attempt(bytes.decode, column[present].tolist(), lambda _: "")
        column[~present] = None
        column[present] = objects(texts, len(texts))
        return column

    def _objects_at(self, keys: Keys) -> Objects | None:
        if keys not in self._objects:
            self._objects[keys] = self._gather(keys) if self._objects_at(keys[:-1]) is not None else None
        return self._objects[keys]

    def _gather(self, keys: Keys) -> Objects | None:
        layout = self._layout.at(keys)
        column = self._field(keys, np.arange(self._count))
        found = False
        for kind, where in by_type(column):
            found |= kind is str or kind is layout.struct
            if kind is str:
                column[where] = self._parse_strings(keys, column[where].tolist(), np.flatnonzero(where))
            elif kind is not layout.struct:
                column[where] = layout.empty
        return column if found else None

    def _parse_strings(self, keys: Keys, texts: list[str], rows: Integers) -> Objects:
        """A path leads on through JSON inside a string."""
        layout = self._layout.at(keys)

        def recover(place: int) -> Any:
            try:
                return (
                    parse_object(texts[place].encode(), layout) if "{" in texts[place][:8] else layout.empty
                )
            except InvalidInput as error:
                self._broken.setdefault(keys, {})[int(rows[place])] = str(error)
                return layout.empty

        return objects(attempt(layout.parse, texts, recover), len(texts))


def as_text(column: Objects, booleans: bool = False) -> tuple[list[str], Mask]:
    """Spell whole numbers as text. What has no spelling becomes empty, and is marked in the mask."""
    unspelled = np.zeros(len(column), bool)
    if all_text(values := column.tolist()):
        return values, unspelled
    texts = column.copy()
    for kind, where in by_type(column):
        if kind is int:
            texts[where] = objects(map(str, column[where].tolist()), int(where.sum()))
        elif kind is float:
            texts[where] = [str(int(x)) if x.is_integer() and abs(x) < _EXACT else "" for x in column[where]]
            unspelled[where] = texts[where] == ""
        elif kind is bool and booleans:
            texts[where] = objects(["false", "true"], 2)[column[where].astype(int)]
        elif kind is not str:
            texts[where], unspelled[where] = "", True
    return texts.tolist(), unspelled
