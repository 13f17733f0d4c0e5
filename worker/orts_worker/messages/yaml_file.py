"""Reads YAML that people write. Every scalar stays text until `convert` knows which type it is meant as."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import yaml

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.limits import MAX_NESTING
from orts_worker.messages.yaml_types import Tree

MAX_YAML_BYTES = 16 << 20
# An alias counts as all that it stands for, so a small file cannot unfold into a huge one.
MAX_YAML_VALUES = 2_000_000

_Mapping: TypeAlias = dict[str, Tree]


def read_yaml(path: Path | str) -> Tree:
    """Return the file as dicts, lists and text. A value left empty is None."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_YAML_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_YAML_BYTES:
        raise InvalidInput(f"{path} is larger than the limit of {MAX_YAML_BYTES >> 20} MB")
    try:
        return _Reader(yaml.parse(content, yaml.CBaseLoader)).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        began = error.context_mark
        context = f" ({error.context} from line {began.line + 1})" if began else ""
        hint = _unseen_character(content.splitlines()[began.line if began else line - 1 : line])
        raise InvalidInput(f"{path}, line {line}: {error.problem}{context}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise InvalidInput(f"{path}, line {line}: {error.reason}; save the file as UTF-8 text") from None


def _unseen_character(lines: list[bytes]) -> str:
    hints = {"\t": "; indent with spaces, not tabs", "\xa0": "; replace the no-break space with a plain one"}
    return "".join(hint for character, hint in hints.items() if character.encode() in b"".join(lines))


def _refuse(event: yaml.Event, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


class _Reader:
    """Builds the tree from the parser's events, since PyYAML's own loaders have no limits."""

    def __init__(self, events: Iterator[yaml.Event]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Tree, int]] = {}
        self._values = 0

    def document(self) -> Tree:
        tree: Tree = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                found = self._value(event, 0)
                if found is not None and tree is not None:
                    raise _refuse(event, "a second document starts here; remove the `---` and keep one")
                tree = tree if found is None else found
        return tree

    def _value(self, event: yaml.NodeEvent, depth: int) -> Tree:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _refuse(event, f"*{event.anchor} names no anchor above it; quote it if it is text")
            value, size = self._anchors[event.anchor]
            self._count(event, size)
            return value
        if depth > MAX_NESTING:
            raise _refuse(event, f"nested deeper than the limit of {MAX_NESTING}")
        # YAML reads the `!` of an unquoted `!beta` as a tag, which would silently drop the word.
        if (tag := getattr(event, "tag", None)) and not tag.startswith("tag:yaml.org,2002:"):
            raise _refuse(event, f"the tag {tag!r} means nothing here; quote it if it is text")
        before = self._values
        self._count(event, 1)
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.value or event.style else None
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._members()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _count(self, event: yaml.Event, values: int) -> None:
        self._values += values
        if self._values > MAX_YAML_VALUES:
            raise _refuse(event, f"more than {MAX_YAML_VALUES:,} values, with aliases written out")

    def _members(self) -> Iterator[yaml.NodeEvent]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield event

    def _mapping(self, depth: int) -> _Mapping:
        own: _Mapping = {}
        merged: _Mapping = {}
        members = self._members()
        for event in members:
            key = self._value(event, depth)
            if not isinstance(key, str):
                raise _refuse(event, "a key must be text")
            if key in own:
                raise _refuse(event, f"the key {key!r} appears twice")
            value = self._value(next(members), depth)
            if key != "<<" or getattr(event, "style", None):
                own[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise _refuse(event, "`<<` merges a mapping, or a list of mappings")
                for name, inherited in source.items():
                    merged.setdefault(name, inherited)
        return merged | own
