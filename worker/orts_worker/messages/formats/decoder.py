"""Applies a mapping to a run of Kafka records."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from orts_worker.messages.demand import Demand
from orts_worker.messages.events import Events
from orts_worker.messages.formats import wording
from orts_worker.messages.formats.collector import Collector
from orts_worker.messages.formats.columns import Integers, Mask, is_blank, objects
from orts_worker.messages.formats.fields import Fields, Matches, Shared
from orts_worker.messages.formats.ids import Ids
from orts_worker.messages.formats.mapping import Mapping
from orts_worker.messages.formats.parsing import Parsed
from orts_worker.messages.formats.records import Headers, Records
from orts_worker.messages.formats.registry import Registry
from orts_worker.messages.formats.sources import Header
from orts_worker.messages.formats.wants import Wants
from orts_worker.turns import give_way

# Each block has a fixed cost, but its columns are read at half the speed once it outgrows the cache.
_BLOCK, _BLOCK_BYTES = 12_000, 12 << 20


class RecordColumns(NamedTuple):
    """Some Kafka records, as columns."""

    values: Sequence[bytes | None]
    # The records' own, in milliseconds, with -1 for none.
    timestamps: Integers
    headers: Headers | None


class Decoder:
    """Reads one format. It may serve several topics, and lives as long as the worker."""

    def __init__(self, mapping: Mapping, registry: Registry) -> None:
        self._mapping = mapping
        self._registry = registry
        self._when_tests = [test for rule in mapping.rules for group in rule.when for test in group]
        self._wants = Wants(mapping, Demand())

    @property
    def needs_headers(self) -> bool:
        return self._wants.needs_headers

    def decode(
        self,
        values: Sequence[bytes | None],
        timestamps: Integers,
        now: int,
        headers: Headers | None = None,
        demand: Demand | None = None,
    ) -> Events:
        """Read the events in these records, as `decode_pieces` does."""
        parts = (slice(start, start + _BLOCK) for start in range(0, len(values), _BLOCK))
        pieces = (RecordColumns(values[part], timestamps[part], headers and headers[part]) for part in parts)
        return self.decode_pieces(pieces, now, demand)

    def decode_pieces(
        self, pieces: Iterable[RecordColumns], now: int, demand: Demand | None = None
    ) -> Events:
        """Read the events in these records. One that cannot be used becomes a rejection.

        Rows count on from piece to piece, and `now` is in microseconds.
        Without a `demand` every field is checked. With one, a value is checked only if its goal needs it.
        Unless the format is strict, a conversion of an undeclared goal has no value or id, and is other
        traffic if it is faulty.
        A conversion with a faulty value, whose goal is both valued and counted, is kept and also rejected.
        The only error raised is `RegistryUnavailable`.
        """
        if not self._wants.serves(demand or Demand()):
            self._wants = Wants(self._mapping, demand or Demand())
        collector, start = Collector(demand, self._wants, self._mapping.strict), 0
        for parsed, timestamps, headers in self._parsed(pieces):
            records = Records(self._wants.layout, parsed.structs, headers)
            self._wants.vocabulary.learn(records, bool(parsed.unusual))
            matches, causes = self._sort(records, parsed, bool(headers))
            ids = Ids(records)
            matches = _with_both_ids(matches, ids)
            collector.begin_block(start, causes)
            shared = Shared(records, ids, matches, timestamps, now, self._mapping.strict)
            for rule, rows in matches:
                collector.add(rule, Fields(shared, rule, rows))
            collector.placeholders += ids.placeholders()
            start += records.count
            # Dropped now, their memory is still in the cache when the next block is parsed.
            del parsed, records, ids, shared
            give_way()
        self._registry.forget_unknown()
        return collector.events()

    def _parsed(self, pieces: Iterable[RecordColumns]) -> Iterator[tuple[Parsed, Integers, Headers]]:
        """Parse the pieces as they come, into blocks."""
        wants, left = self._wants, iter(pieces)
        while True:
            parsed = Parsed(wants.layout, wants.vocabulary.parse, self._registry)
            timestamps, headers = list[Integers](), list[Any]()
            for piece in left:
                parsed.add(piece.values)
                timestamps.append(piece.timestamps)
                headers += piece.headers if piece.headers and wants.needs_headers else ()
                if len(parsed.structs) >= _BLOCK or parsed.size >= _BLOCK_BYTES:
                    break
            if not parsed.structs:
                return
            parsed.finish()
            yield parsed, np.concatenate(timestamps), headers

    def _sort(self, records: Records, parsed: Parsed, has_headers: bool) -> tuple[Matches, dict[int, str]]:
        """Sort the records into each rule's rows, rejections and other traffic."""
        causes, readable = parsed.causes, np.ones(records.count, bool)
        readable[list(causes)] = False
        matches, unmatched = self._match(records, readable)
        if records.broken:
            causes = self._unreadable_inside(records, matches) | causes
            readable[list(causes)] = False
            unmatched &= readable
            matches = [(rule, rows[readable[rows]]) for rule, rows in matches if readable[rows].any()]
        if self._mapping.strict:
            causes |= self._explain_unmatched(records, unmatched.nonzero()[0])
        elif causes:
            # A record with no value is a tombstone, which tells a compacted topic to forget its key.
            other = {row for row in parsed.causes if parsed.unusual[row] is None}
            other.update(self._other_traffic_by_headers(records, ~readable) if has_headers else ())
            causes = {row: cause for row, cause in causes.items() if row not in other}
        return matches, causes

    def _match(self, records: Records, readable: Mask) -> tuple[Matches, Mask]:
        """The rows of each rule that has any, and the records that no rule is about."""
        wanted = readable & ~records.matching(self._mapping.exclude, readable)
        unmatched = wanted.copy()
        matches = []
        for rule in self._mapping.rules:
            if rule.incidental:
                matched = wanted
            elif unmatched.any():
                matched = records.matching(rule.when, unmatched)
                unmatched &= ~matched
            else:
                continue
            matches.append((rule, (matched & ~records.matching(rule.unless, matched)).nonzero()[0]))
        return [(rule, rows) for rule, rows in matches if len(rows)], unmatched

    def _unreadable_inside(self, records: Records, matches: Matches) -> dict[int, str]:
        """Broken JSON in a string rejects its record, unless that is a conversion which can do without it."""
        causes: dict[int, str] = {}
        for keys, broken in records.broken.items():
            if self._wants.layout.at(keys).needed:
                spared = [rows for rule, rows in matches if self._mapping.converts_without(rule, keys)]
                causes |= {row: broken[row] for row in broken.keys() - chain.from_iterable(spared)}
        return causes

    def _other_traffic_by_headers(self, records: Records, unreadable: Mask) -> list[int]:
        """A body need not be JSON if a header says what the record is, and it is nothing that is mapped."""
        rows = unreadable.nonzero()[0]
        described = np.zeros(len(unreadable), bool)
        for source in {test.source for test in self._when_tests if isinstance(test.source, Header)}:
            described[rows] |= ~is_blank(objects(records.read(source, rows)))
        other: list[int] = self._match(records, described)[1].nonzero()[0].tolist()
        return other

    def _explain_unmatched(self, records: Records, rows: Integers) -> dict[int, str]:
        """Blame the field that the first rule tests."""
        tests = self._when_tests
        if len(rows) == 0 or not tests:
            return {}
        source = tests[0].source
        known = ", ".join(
            sorted({word for test in tests if test.source == source for word in test.accepted.words})
        )
        return {
            row: wording.missing(str(source))
            if value is None
            else f"unknown kind of message: {source} is {wording.shown(value)}; the kinds are {known}"
            for row, value in zip(rows.tolist(), records.read(source, rows), strict=True)
        }


def _with_both_ids(matches: Matches, ids: Ids) -> Matches:
    """Narrow each incidental link to the records that have both its ids."""
    narrowed = []
    for rule, rows in matches:
        if rule.incidental:
            for source in (rule.fields.get("other") or rule.fields["account"], rule.fields["unit"]):
                rows = rows[ids.read(source, rows) != 0]
        if len(rows):
            narrowed.append((rule, rows))
    return narrowed
