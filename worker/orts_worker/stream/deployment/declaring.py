"""Declaring, changing and removing experiments.

Each goes to the definitions topic, which ingest reads, and to the shard log. Ingest passes on whatever it
finds in the former, so a command that dies between the two still takes effect.
"""

import asyncio
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from orts_worker.engine.log.records import Declaration, Define, Record, Sync
from orts_worker.messages.changes import check_change, describe_changes
from orts_worker.messages.definitions import Definition
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.limits import MAX_ARM_SLOTS, MAX_EXPERIMENTS
from orts_worker.stream import wall
from orts_worker.stream.deployment.control import Control, new_command
from orts_worker.stream.deployment.definitions import Deployment


class Planned(NamedTuple):
    declaration: Declaration
    # Empty if nothing changes.
    changes: list[str]


async def plan(control: Control, definitions: Mapping[str, Definition]) -> dict[str, Planned]:
    """What `apply` would do. If any change is refused, this raises and none is made."""
    check_room(control, definitions)
    now = wall.now()
    allocations = await control.allocations(control.declared.keys() & definitions.keys())
    planned = {}
    for key, new in definitions.items():
        if (old := control.declared.get(key)) is None:
            # Checked here alone: the warm start stays in the file when its arms are later removed.
            if strangers := [arm for arm in new.warm_start if arm not in new.arms]:
                raise InvalidInput(f"{key}: warm_start names {strangers[0]!r}, which is not an arm")
            planned[key] = Planned(Declaration(new, born=now), ["declared"])
        elif old.definition == new:
            planned[key] = Planned(old, [])
        else:
            check_change(key, old.definition, new)
            figures = allocations[key].arms if key in allocations else {}
            if all(arm in figures and figures[arm].state == "disabled" for arm in new.arms):
                raise InvalidInput(f"{key}: every arm would be a disabled one; enable one first")
            declaration = old.changed_to(new, now)
            if len(declaration.retired) + len(new.arms) > MAX_ARM_SLOTS:
                raise InvalidInput(
                    f"{key}: its arms and those lately removed would be more than {MAX_ARM_SLOTS:,}"
                )
            planned[key] = Planned(declaration, describe_changes(old.definition, new))
    return planned


def changed(planned: Mapping[str, Planned]) -> dict[str, Declaration]:
    return {key: declaration for key, (declaration, changes) in planned.items() if changes}


async def declare(control: Control, declarations: Mapping[str, Declaration | None]) -> bool:
    """None removes an experiment. Return whether a worker has already published the result."""
    definitions = control.definitions
    revisions = await control.sender.send([definitions.declaring(*item) for item in declarations.items()])
    if definitions.deployment is None and (declarations or control.declared):
        shards, ids = len(control.stores), await control.topic_ids(control.settings.sources)
        await control.sender.send([definitions.founding(Deployment(shards, shards, ids))])
    records: list[tuple[int, Record]] = [
        (control.shard_of(key), Define(key, revision, declaration))
        for (key, declaration), revision in zip(declarations.items(), revisions, strict=True)
    ]
    syncs = {shard: new_command("", Sync()) for shard, _ in records}
    await control.append([*records, *syncs.items()])
    if not all([await control.stores[shard].has_owner() for shard in syncs]):
        return False
    await asyncio.gather(*(control.reply(shard, sync.id) for shard, sync in syncs.items()))
    return True


def check_room(control: Control, keys: Iterable[str]) -> None:
    if len(control.declared.keys() | keys) > MAX_EXPERIMENTS:
        raise InvalidInput(f"a deployment holds at most {MAX_EXPERIMENTS:,} experiments")
