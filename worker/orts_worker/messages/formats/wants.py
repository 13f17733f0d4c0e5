"""All that a decoder reads from each record: the mapping's fields, and those of `segments` and `where`."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from functools import cache

import msgspec
import numpy as np

from orts_worker.messages.demand import Demand
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.formats.columns import Values, all_text, spelled
from orts_worker.messages.formats.conditions import check_comparisons
from orts_worker.messages.formats.layout import KeysInUse
from orts_worker.messages.formats.mapping import Mapping
from orts_worker.messages.formats.records import Records
from orts_worker.messages.formats.sources import (
    Condition,
    Field,
    FieldSource,
    Header,
    leaves,
    parse_condition,
    parse_source,
    tested,
)
from orts_worker.messages.goals import Where
from orts_worker.messages.limits import CONTROL_CHARACTER, MAX_NAME_LENGTH

_NAMES = "experiment", "arm", "goal"
# A field with more is left out of the vocabulary.
_MOST_WORDS = 500
# Fewer records are not worth a new parser.
_FEWEST_RECORDS = 1_000


class Wants:
    """All that is read from each record. It serves until a `where` or a `segments` changes."""

    def __init__(self, mapping: Mapping, demand: Demand) -> None:
        self._written = deepcopy((demand.narrowed, demand.attributes))
        source_of = cache(lambda *paths: parse_source(list(paths), mapping.envelopes))
        self.narrowed: dict[str, dict[str, Condition]] = {
            goal: {label: parse_condition(where, mapping.envelopes) for label, where in wheres.items()}
            for goal, wheres in demand.narrowed.items()
        }
        self.attributes: dict[str, tuple[FieldSource, ...]] = {
            experiment: tuple(source_of(*paths) for paths in attributes)
            for experiment, attributes in demand.attributes.items()
        }
        every = _leaves(*mapping.sources(), *self._sources())
        needed = _leaves(*mapping.sources(but="value"))
        self.needs_headers = any(isinstance(leaf, Header) for leaf in every)
        self.layout = KeysInUse(
            [leaf.keys for leaf in every if isinstance(leaf, Field)],
            [leaf.keys for leaf in needed if isinstance(leaf, Field)],
        )
        names = (rule.fields[field] for rule in mapping.rules for field in _NAMES if field in rule.fields)
        worded = _leaves(*names, *tested(*(rule.when for rule in mapping.rules)), *self._sources())
        self.vocabulary = Vocabulary(self.layout, (leaf for leaf in worded if isinstance(leaf, Field)))

    def serves(self, demand: Demand) -> bool:
        return self._written == (demand.narrowed, demand.attributes)

    def _sources(self) -> Iterator[FieldSource]:
        for conditions in self.narrowed.values():
            yield from tested(*conditions.values())
        for sources in self.attributes.values():
            yield from sources


def check_path(path: str) -> None:
    """Refuse a path of `segments` or `where` that no record could be read by."""
    parse_source(path, ())


def check_where(where: Where) -> None:
    """Refuse a `where` that is no condition, or that could not mean what it seems to."""
    parse_condition(where, ())
    for group in where if isinstance(where, list) else [where]:
        for path, words in group.items():
            if words == []:
                raise InvalidInput(f"{path} is given no value to match")
            check_comparisons(words)


def attribute_values(column: Values) -> Sequence[str]:
    """Spell JSON values as the values of a segment's attribute: short, printable text, or "" for none."""
    texts = spelled(column)
    distinct = set(texts)
    if "".join(distinct).isprintable() and max(map(len, distinct), default=0) <= MAX_NAME_LENGTH:
        return texts
    return [CONTROL_CHARACTER.sub(" ", text[:MAX_NAME_LENGTH]) for text in texts]


def _leaves(*sources: FieldSource) -> list[FieldSource]:
    return [leaf for source in dict.fromkeys(sources) for leaf in leaves(source)]


class Vocabulary:
    """Has a `parse` that gives the same string object for each known word, and refuses any other word.

    Such strings need no allocating, hashing or comparing. A refused record is parsed again in the plain way,
    so no result depends on what has been learnt.
    """

    def __init__(self, layout: KeysInUse, fields: Iterable[Field]) -> None:
        self.parse = layout.parse
        self._layout = layout
        self._words = {field: set[str]() for field in fields if layout.is_plain(field.keys)}

    def learn(self, records: Records, refused_some: bool) -> None:
        first = self.parse is self._layout.parse
        if not (refused_some or (first and self._words and records.count >= _FEWEST_RECORDS)):
            return
        before, rows = self._sizes(), np.arange(records.count)
        for field, words in list(self._words.items()):
            values = [value for value in records.read(field, rows) if value is not None]
            if all_text(values):
                words.update(values)
            too_long = max(map(len, words), default=0) > MAX_NAME_LENGTH
            if not all_text(values) or too_long or len(words) > _MOST_WORDS:
                del self._words[field]
        if first or self._sizes() != before:
            known = {field.keys: words for field, words in self._words.items() if words}
            self.parse = msgspec.json.Decoder(self._layout.knowing(known)).decode

    def _sizes(self) -> list[int]:
        return list(map(len, self._words.values()))
