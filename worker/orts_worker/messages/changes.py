"""The difference between two definitions of an experiment, in words."""

import msgspec

from orts_worker.messages.definitions import FIXED_FIELDS, Definition
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.phrases import listed

_NAMES_SHOWN = 5
_LONGEST_VALUE = 120


def describe_changes(old: Definition, new: Definition) -> list[str]:
    changes = []
    if added := [arm for arm in new.arms if arm not in old.arms]:
        changes.append(f"added {listed(added, _NAMES_SHOWN, str)}")
    if removed := [arm for arm in old.arms if arm not in new.arms]:
        changes.append(f"removed {listed(removed, _NAMES_SHOWN, str)}")
    if new.arms[0] != old.arms[0]:
        changes.append(f"reference {old.arms[0]} -> {new.arms[0]}")
    if not changes and new.arms != old.arms:
        changes.append("reordered the arms")
    return changes + [_change(name, old, new) for name in _changed_fields(old, new) if name != "arms"]


def check_change(key: str, old: Definition, new: Definition) -> None:
    if fixed := [_change(name, old, new) for name in _changed_fields(old, new) if name in FIXED_FIELDS]:
        raise InvalidInput(
            f"{key}: cannot change {', '.join(fixed)}, since what it has learnt would mean something else. "
            "Declare it under a new key, or `orts-worker remove` it first"
        )


def _changed_fields(old: Definition, new: Definition) -> list[str]:
    return [name for name in Definition.__struct_fields__ if getattr(old, name) != getattr(new, name)]


def _change(name: str, old: Definition, new: Definition) -> str:
    before, after = (msgspec.json.encode(getattr(d, name)).decode().replace('"', "") for d in (old, new))
    return f"{name} {before[:_LONGEST_VALUE]} -> {after[:_LONGEST_VALUE]}"
