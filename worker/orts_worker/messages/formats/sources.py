"""Where a mapping finds a value: a field, a header, a constant, or one made from several of these."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.limits import MAX_NESTING
from orts_worker.messages.yaml_types import Tree, suggestion

Keys: TypeAlias = tuple[str, ...]
Source: TypeAlias = "Field | Header | Constant | First | Join | Product"


@dataclass(frozen=True)
class Field:
    keys: Keys

    def __str__(self) -> str:
        return ".".join(self.keys)


@dataclass(frozen=True)
class Header:
    name: str

    def __str__(self) -> str:
        return f"header:{self.name}"


@dataclass(frozen=True)
class Constant:
    text: str

    def __str__(self) -> str:
        return repr(self.text)


@dataclass(frozen=True)
class First:
    """The first part that is not blank."""

    parts: tuple[Source, ...]

    def __str__(self) -> str:
        return " or ".join(map(str, self.parts))


@dataclass(frozen=True)
class Join:
    """One id made of all the parts. It is missing if any of them is."""

    parts: tuple[Source, ...]

    def __str__(self) -> str:
        return " + ".join(map(str, self.parts))


@dataclass(frozen=True)
class Product:
    """The parts multiplied, as a price by a quantity. It is missing if any of them is."""

    parts: tuple[Source, ...]

    def __str__(self) -> str:
        return " * ".join(map(str, self.parts))


def parse_source(tree: Tree, envelopes: tuple[Keys, ...]) -> Source:
    match tree:
        case str() if tree.startswith("header:"):
            return Header(tree.removeprefix("header:"))
        case str() if tree.startswith(".") or not envelopes:
            return Field(parse_path(tree.removeprefix(".")))
        case str():
            return _first(Field(envelope + parse_path(tree)) for envelope in (*envelopes, ()))
        case [_, *_]:
            return _first(parse_source(part, envelopes) for part in tree)
        case {"constant": str(text), **rest} if not rest:
            return Constant(text)
        case {"join": [_, *_] as parts, **rest} if not rest:
            return Join(tuple(parse_source(part, envelopes) for part in parts))
        case {"multiply": [_, *_] as parts, **rest} if not rest:
            return Product(tuple(parse_source(part, envelopes) for part in parts))
    keys = {"constant", "join", "multiply"}
    hint = suggestion(next(iter(tree), ""), keys - set(tree)) if isinstance(tree, dict) else ""
    raise InvalidInput(
        "expected a path, a list of paths, {constant: TEXT}, {join: [PATH, ...]} or {multiply: [PATH, ...]}"
        + hint
    )


def parse_path(text: str) -> Keys:
    keys = tuple(key.replace("\\.", ".") for key in re.split(r"(?<!\\)\.", text))
    if len(keys) > MAX_NESTING or not all(re.fullmatch(r'[^"\\\x00-\x1f]+', key) for key in keys):
        raise InvalidInput(
            f"{text!r} is not a path; write it like context.traits.id, with \\. for a dot in a key"
        )
    return keys


def leaves(source: Source) -> Iterator[Source]:
    if isinstance(source, First | Join | Product):
        for part in source.parts:
            yield from leaves(part)
    else:
        yield source


def _first(choices: Iterable[Source]) -> First:
    parts = [part for choice in choices for part in (choice.parts if isinstance(choice, First) else [choice])]
    return First(tuple(dict.fromkeys(parts)))
