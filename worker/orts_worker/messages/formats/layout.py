"""Compiles a mapping's paths into msgspec types, so that parsing builds only the fields in use."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from orts_worker.messages.formats.columns import Column
from orts_worker.messages.formats.sources import Keys


class Layout:
    """The keys in use in one JSON object.

    Every key takes any value, since a topic's other traffic may use the same key for something else.
    """

    def __init__(self, paths: Iterable[Keys]) -> None:
        below: defaultdict[str, list[Keys]] = defaultdict(list)
        for key, *rest in paths:
            below[key] += [tuple(rest)] if rest else []
        attributes = {f"field{place}": key for place, key in enumerate(below)}
        self.children = {key: Layout(rest) for key, rest in below.items() if rest}
        self.getters = {key: _getter(attribute) for attribute, key in attributes.items()}
        fields = [(attribute, self._type_of(key), None) for attribute, key in attributes.items()]
        self.struct: type[msgspec.Struct] = msgspec.defstruct("Object", fields, rename=attributes, gc=False)
        self.empty = self.struct()
        self.parse = msgspec.json.Decoder(self.struct).decode
        # Slower, but reads 1e999 as infinity, which leaves the verdict to the field that holds it.
        self.parse_any_number = msgspec.json.Decoder(self.struct, float_hook=float).decode

    def at(self, keys: Keys) -> "Layout":
        return self.children[keys[0]].at(keys[1:]) if keys else self

    def _type_of(self, key: str) -> Any:
        if key not in self.children:
            return Any
        return self.children[key].struct | list | str | int | float | bool | None


def _getter(attribute: str) -> Callable[[Column], Column]:
    """Python specialises a written-out attribute read, which then takes a third of the time of `attrgetter`.

    The attribute's name is made above, never taken from a mapping.
    """
    getter: Callable[[Column], Column] = eval(f"lambda structs: [struct.{attribute} for struct in structs]")
    return getter
