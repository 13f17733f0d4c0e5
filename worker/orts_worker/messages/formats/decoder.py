"""Applies a mapping to a run of Kafka records."""

from collections.abc import Container, Sequence

import numpy as np

from orts_worker.messages.events import Events
from orts_worker.messages.formats import wording
from orts_worker.messages.formats.collector import Collector
from orts_worker.messages.formats.columns import Integers, Mask, all_null, is_blank, objects
from orts_worker.messages.formats.fields import Fields, Matches, Shared
from orts_worker.messages.formats.layout import Layout
from orts_worker.messages.formats.mapping import Mapping, Rule
from orts_worker.messages.formats.parsing import parse_records
from orts_worker.messages.formats.records import Headers, Records
from orts_worker.messages.formats.registry import Registry
from orts_worker.messages.formats.sources import Field, Header, leaves

# Each column is a pass over the parsed records, at half the speed once they outgrow the processor's cache.
_BLOCK = 3_000


class Decoder:
    def __init__(self, mapping: Mapping, registry: Registry) -> None:
        sources = [leaf for source in mapping.sources() for leaf in leaves(source)]
        self.needs_headers = any(isinstance(source, Header) for source in sources)
        self._mapping = mapping
        self._registry = registry
        self._when_tests = [test for rule in mapping.rules for group in rule.when for test in group]
        self._layout = Layout(source.keys for source in sources if isinstance(source, Field))

    def decode(
        self,
        values: Sequence[bytes | None],
        timestamps: Integers,
        now: int,
        headers: Headers | None = None,
        goals: Container[str] | None = None,
    ) -> Events:
        """A record that cannot be used becomes one rejection and nothing else.

        `timestamps` are the records' own, in milliseconds, with -1 for none; `now` is in microseconds.
        Given the declared `goals`, a faulty conversion of another goal is other traffic and no rejection,
        unless the format is strict. The only error raised is `RegistryUnavailable`.
        """
        collector = Collector(None if self._mapping.strict else goals)
        for start in range(0, len(values), _BLOCK):
            block = slice(start, start + _BLOCK)
            own_headers = headers[block] if headers and self.needs_headers else None
            records, matches, causes = self._sort(values[block], own_headers)
            collector.begin_block(start, causes)
            shared = Shared(records, matches, timestamps[block], now, self._mapping.strict)
            for rule, rows in matches:
                collector.add(rule, Fields(shared, rule, rows))
        self._registry.forget_unknown()
        return collector.events()

    def _sort(
        self, values: Sequence[bytes | None], headers: Headers | None
    ) -> tuple[Records, Matches, dict[int, str]]:
        """Parse the records, and sort them into each rule's rows, rejections and other traffic."""
        structs, causes = parse_records(values, self._layout, self._registry)
        records = Records(self._layout, structs, headers)
        causes = records.broken | causes
        readable = np.ones(len(values), bool)
        readable[list(causes)] = False
        matches, unmatched = self._match(records, readable)
        if self._mapping.strict:
            causes |= self._explain_unmatched(records, unmatched.nonzero()[0])
        elif causes and headers:
            for row in self._other_traffic_by_headers(records, ~readable):
                del causes[row]
        return records, matches, causes

    def _match(self, records: Records, readable: Mask) -> tuple[Matches, Mask]:
        """The rows of each rule that has any, and the records that no rule is about."""
        wanted = readable & ~records.matching(self._mapping.exclude, readable)
        unmatched = wanted.copy()
        matches = []
        for rule in self._mapping.rules:
            if rule.incidental:
                matched = _with_both_ids(records, rule, wanted)
            elif unmatched.any():
                matched = records.matching(rule.when, unmatched)
                unmatched &= ~matched
            else:
                continue
            matches.append((rule, (matched & ~records.matching(rule.unless, matched)).nonzero()[0]))
        return [(rule, rows) for rule, rows in matches if len(rows)], unmatched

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
        known = ", ".join(sorted({word for test in tests if test.source == source for word in test.words}))
        return {
            row: wording.missing(str(source))
            if value is None
            else f"unknown kind of message: {source} is {wording.shown(value)}; the kinds are {known}"
            for row, value in zip(rows.tolist(), records.read(source, rows), strict=True)
        }


def _with_both_ids(records: Records, rule: Rule, among: Mask) -> Mask:
    both = among.copy()
    for field in ("other", "unit"):
        column = records.read(rule.fields[field], both.nonzero()[0])
        if not all(column):
            both[both] = False if all_null(column) else ~is_blank(objects(column))
    return both
