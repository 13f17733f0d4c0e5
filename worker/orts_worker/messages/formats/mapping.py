"""A format, as a preset or a user's YAML file states it."""

import fnmatch
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.formats.sources import Keys, Source, parse_path, parse_source
from orts_worker.messages.yaml_file import read_yaml
from orts_worker.messages.yaml_types import Tree, convert, suggestion

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.yaml"))}

# The required and the optional fields of each kind. A record is of the first kind that it matches.
_KINDS = {
    "exposure": (("experiment", "arm", "unit"), ("time",)),
    "counts": (("experiment", "time", "arms"), ()),
    "link": (("unit", "other"), ("time",)),
    "conversion": (("goal", "unit"), ("time", "value", "id", "experiment")),
}


@dataclass(frozen=True)
class Test:
    """A value, read as text, is one of `words` or fits `pattern`."""

    source: Source
    words: frozenset[str]
    pattern: re.Pattern[str] | None

    @cached_property
    def only_word(self) -> str | None:
        """The one text that passes, if no number or boolean is spelled the same."""
        word = next(iter(self.words)) if len(self.words) == 1 and not self.pattern else ""
        return None if re.fullmatch(r"-?\d*|true|false", word) else word

    def passes(self, text: str) -> bool:
        return text in self.words or bool(text and self.pattern and self.pattern.match(text))


# A record matches if it passes every test of any one group.
Condition = tuple[tuple[Test, ...], ...]
_ALWAYS: Condition = ((),)


@dataclass(frozen=True)
class Rule:
    kind: str
    when: Condition
    unless: Condition
    fields: dict[str, Source]
    # A link with no `when` is taken from any record that has both ids, whatever else that record is.
    incidental: bool


@dataclass(frozen=True)
class Mapping:
    strict: bool
    exclude: Condition
    rules: tuple[Rule, ...]

    def sources(self) -> Iterator[Source]:
        groups = list(self.exclude)
        for rule in self.rules:
            yield from rule.fields.values()
            groups += rule.when + rule.unless
        yield from (test.source for group in groups for test in group)


_Rules = dict[str, Any] | list[dict[str, Any]]


class _File(Struct):
    extends: str = ""
    strict: bool = False
    within: str | list[str] = []
    exclude: Any = None
    unit: Any = None
    time: Any = None
    exposure: _Rules = []
    counts: _Rules = []
    link: _Rules = []
    conversion: _Rules = []


def load_mapping(path: Path) -> Mapping:
    tree = read_yaml(path)
    try:
        return _compile(convert(_with_preset(tree), _File))
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None


def _with_preset(tree: Tree) -> Tree:
    """A rule changes the preset's rule field by field. Any other key replaces the preset's."""
    if not isinstance(tree, dict) or not isinstance(name := tree.get("extends"), str):
        return tree
    if name not in PRESETS:
        hint = suggestion(name, PRESETS) or f"; they are {', '.join(PRESETS)}"
        raise InvalidInput(f"extends: {name!r} is not a preset{hint}")
    preset = _with_preset(read_yaml(PRESETS[name]))
    assert isinstance(preset, dict)
    merged = preset | tree
    for kind in _KINDS:
        if isinstance(theirs := preset.get(kind), dict) and isinstance(ours := tree.get(kind), dict):
            merged[kind] = theirs | ours
    return merged


def _compile(file: _File) -> Mapping:
    envelopes = tuple(map(parse_path, _listed(file.within)))
    shared = {"unit": file.unit, "time": file.time}
    rules = tuple(
        _rule(kind, shared, written, envelopes) for kind in _KINDS for written in _listed(getattr(file, kind))
    )
    if not rules:
        raise InvalidInput(f"nothing is mapped; add `extends`, or one of {', '.join(_KINDS)}")
    for rule in [rule for rule in rules if not rule.incidental][:-1]:
        if rule.when == _ALWAYS:
            raise InvalidInput(
                f"{rule.kind}: it needs a `when`, or it takes every record from the other rules"
            )
    return Mapping(file.strict, _condition(file.exclude, envelopes, "exclude"), rules)


def _rule(kind: str, shared: dict[str, Tree], written: dict[str, Tree], envelopes: tuple[Keys, ...]) -> Rule:
    required, optional = _KINDS[kind]
    keys = ("when", "unless", *required, *optional)
    for key in written:
        if key not in keys:
            hint = suggestion(key, keys) or f"; the keys are {', '.join(keys)}"
            raise InvalidInput(f"{kind}: unknown key {key!r}{hint}")
        if written[key] is None:
            raise InvalidInput(f"{kind}: {key} is left empty")
    fields = {}
    for name in required + optional:
        if (tree := written.get(name, shared.get(name))) is not None:
            fields[name] = _source(tree, envelopes, f"{kind}: {name}")
        elif name in required:
            raise InvalidInput(f"{kind}: {name} is missing")
    when = _condition(written.get("when"), envelopes, f"{kind}: when")
    unless = _condition(written.get("unless"), envelopes, f"{kind}: unless")
    return Rule(kind, when or _ALWAYS, unless, fields, incidental=kind == "link" and not when)


def _source(tree: Tree, envelopes: tuple[Keys, ...], where: str) -> Source:
    try:
        return parse_source(tree, envelopes)
    except InvalidInput as error:
        raise InvalidInput(f"{where}: {error}") from None


def _condition(tree: Tree, envelopes: tuple[Keys, ...], where: str) -> Condition:
    groups = convert(_listed(tree), list[dict[str, str | list[str]]], where)
    if not all(groups):
        raise InvalidInput(f"{where}: a condition needs at least one `path: value`")
    return tuple(
        tuple(_test(_source(path, envelopes, where), _listed(words)) for path, words in group.items())
        for group in groups
    )


def _test(source: Source, words: list[str]) -> Test:
    # Only `*` is special: event names hold brackets and question marks.
    patterns = [fnmatch.translate(re.sub(r"[\[?]", r"[\g<0>]", word)) for word in words if "*" in word]
    pattern = re.compile("|".join(patterns), re.IGNORECASE) if patterns else None
    exact = {word for word in words if "*" not in word}
    # In YAML, `True` and `TRUE` are the boolean too.
    exact |= {word.lower() for word in exact} & {"true", "false"}
    return Test(source, frozenset(exact), pattern)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
