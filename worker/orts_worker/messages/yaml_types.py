"""Has msgspec type a tree of text, and adds the three things that it cannot do.

Those are people's spellings, such as `yes`, `20%` or a bare date; the keys that lead to a fault, which it
leaves out for a dict; and plain words for what was expected.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from reprlib import Repr
from types import NoneType, UnionType
from typing import Annotated, Any, TypeAlias, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import inspect as kinds

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.goals import Margin, Share
from orts_worker.messages.phrases import suggestion

Tree: TypeAlias = "str | list[Tree] | dict[str, Tree] | None"
T = TypeVar("T")

NULLS = (None, "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}

_fields = cache(lambda struct: {field.encode_name: field for field in msgspec.structs.fields(struct)})
_brief = Repr()
_brief.maxstring = 60


def convert(tree: Tree, target: type[T], *place: str) -> T:
    """Read `tree` as `target`. An error starts with `place`, and then the keys that lead to the fault."""
    choices = get_args(target) if get_origin(target) in (Union, UnionType) else (target,)
    for choice in choices:
        with suppress(msgspec.ValidationError):
            value = None if NoneType in choices and tree in NULLS else _respelled(tree, choice, place)
            typed: T = msgspec.convert(value, choice)
            return typed
    raise _fault(*place, _mismatch(tree, [choice for choice in choices if choice is not NoneType]))


def _respelled(tree: Tree, target: Any, place: tuple[str, ...]) -> object:
    """The value that `tree` spells if it is meant as `target`, or else `tree` as it is."""
    bare = get_args(target)[0] if get_origin(target) is Annotated else target
    match tree:
        case dict() if hasattr(bare, "__struct_fields__"):
            return _struct(tree, bare, place)
        case dict() if get_origin(bare) is dict:
            keys, of = get_args(bare)
            return {convert(k, keys, *place): convert(v, of, *place, _brief.repr(k)) for k, v in tree.items()}
        case list() if get_origin(bare) in (list, tuple):
            return [convert(item, get_args(bare)[0], *place) for item in tree]
        case str() if read := _SPELLINGS.get(target) or _SPELLINGS.get(bare):
            try:
                return read(tree)
            except (ValueError, LookupError, ArithmeticError):
                raise msgspec.ValidationError from None
    return tree


def _struct(tree: dict[str, Tree], target: type[msgspec.Struct], place: tuple[str, ...]) -> object:
    fields, values = _fields(target), dict[str, object]()
    for key, value in tree.items():
        if key not in fields:
            hint = suggestion(key, fields) or f"; the keys are {', '.join(fields)}"
            raise _fault(*place, f"unknown key {_brief.repr(key)}{hint}")
        if value not in NULLS or (value and fields[key].required):
            values[key] = convert(value, fields[key].type, *place, key)
    try:
        return msgspec.convert(values, target)
    except msgspec.ValidationError as error:
        missing = [f"{key} is missing" for key in fields if fields[key].required and key not in values]
        raise _fault(*place, missing[0] if missing else str(error.__cause__ or error)) from None


def _proportion(text: str) -> float:
    if text.endswith("%"):
        # In decimal, so that 1.1% equals 0.011.
        return float(Decimal(text[:-1]).scaleb(-2))
    part, _, whole = text.partition("/")
    # A bare 10 is far more often meant as 10% than as 1000%.
    if (number := float(part) / float(whole or 1)) > 1:
        raise ValueError(text)
    return number


def _moment(text: str) -> datetime:
    moment = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


_SPELLINGS: dict[object, Callable[[str], object]] = {
    bool: lambda text: _BOOLEANS[text.lower()],
    int: int,
    float: float,
    datetime: _moment,
    Share: _proportion,
    Margin: _proportion,
}


def _fault(*parts: str) -> InvalidInput:
    return InvalidInput(": ".join(parts))


def _mismatch(tree: Tree, choices: list[Any]) -> str:
    expected = f"expected {' or '.join(map(_describe, choices))}"
    if isinstance(tree, str):
        words = [word for choice in choices for word in get_args(choice) if isinstance(word, str)]
        return f"{expected}, not {_brief.repr(tree)}{suggestion(tree, words)}"
    if isinstance(tree, list):
        return f"{expected}, not a list of {len(tree):,}"
    return f"{expected}, not {'an empty value' if tree is None else 'a mapping'}"


def _describe(target: Any) -> str:
    info = kinds.type_info(target)
    match info.type if isinstance(info, kinds.Metadata) else info:
        case kinds.FloatType(le=most) if target in (Share, Margin):
            return f"a proportion such as 20% or 0.2 (from 0 to {most:.0%})"
        case kinds.IntType() | kinds.FloatType() as kind:
            bounds = [
                f"{words} {x:g}" for op, words in _BOUNDS.items() if (x := getattr(kind, op)) is not None
            ]
            noun = "a whole number" if isinstance(kind, kinds.IntType) else "a number"
            return f"{noun} ({' and '.join(bounds)})" if bounds else noun
        case kinds.StrType(min_length=least, max_length=int(most)):
            return f"text of {least or 0} to {most} characters"
        case kinds.BoolType():
            return "true or false"
        case kinds.LiteralType(values=words):
            return " or ".join(map(str, words))
        case kinds.DateTimeType():
            return "a date or time such as 2027-01-04 or 2027-01-04T10:00:00Z"
        case kinds.TupleType(item_types=members):
            return f"a list of {len(members)}"
        case kinds.CollectionType(min_length=least, max_length=most):
            return f"a list{f' of {least} to {most:,}' if most else ''} such as [a, b]"
        case kinds.StructType() | kinds.DictType():
            return "a mapping of `key: value` lines"
    return "text"
