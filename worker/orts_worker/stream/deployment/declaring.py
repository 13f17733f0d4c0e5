"""Declaring, changing and removing experiments.

Each goes to the definitions topic, which ingest reads, and to the shard log. Ingest passes on whatever it
finds in the former, so a command that dies between the two still takes effect.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from orts_worker.engine.log.records import Declaration, Define, Record, Sync
from orts_worker.messages.changes import check_change, describe_changes
from orts_worker.messages.definitions import Definition
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.limits import MAX_ARM_SLOTS, MAX_EXPERIMENTS
from orts_worker.messages.outputs import Change
from orts_worker.messages.times import to_datetime
from orts_worker.stream import wall
from orts_worker.stream.clients.kafka import Outgoing
from orts_worker.stream.deployment.control import Control, NoWorker, new_command
from orts_worker.stream.deployment.definitions import Deployment


class Planned(NamedTuple):
    """What `apply` would make of one experiment."""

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
            try:
                check_change(key, old.definition, new)
            except InvalidInput as refusal:
                raise InvalidInput(
                    f"{refusal}. Then `orts-worker backfill KEY --since TIME` counts the earlier events"
                ) from None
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


def started_earlier(control: Control, declarations: Mapping[str, Declaration]) -> dict[str, int]:
    """Each `starts` that is new, or has been moved back, and lies in the past."""
    earlier = {}
    for key, declaration in declarations.items():
        old, starts = control.declared.get(key), declaration.definition.enrolment_us[0]
        counted_from = min(wall.now(), old.definition.enrolment_us[0]) if old else wall.now()
        if declaration.definition.starts and starts < counted_from:
            earlier[key] = starts
    return earlier


async def declare(control: Control, declarations: Mapping[str, Declaration | None]) -> bool:
    """Declare these experiments, or remove those that are None. Say if a worker has published the result."""
    definitions = control.definitions
    declarations = {
        key: each and replace(each, by=control.by, reason=control.reason)
        for key, each in declarations.items()
    }
    # A tombstone cannot tell the shard who wrote it, so a removal is entered in the history from here.
    removal = msgspec.json.encode(Change(to_datetime(wall.now()), "removed", control.by, control.reason))
    outgoing = [definitions.declaring(*item) for item in declarations.items()]
    outgoing += [
        Outgoing(control.settings.history_topic, key.encode(), removal)
        for key, declaration in declarations.items()
        if declaration is None and control.settings.history_topic in control.partitions
    ]
    if outgoing:
        control.note_change_sent()
    revisions = (await control.sender.send(outgoing))[: len(declarations)]
    control.declared.update({key: each for key, each in declarations.items() if each})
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
    try:
        for shard, sync in syncs.items():
            await control.reply(shard, sync.id)
    except NoWorker:
        return False
    return True


def check_room(control: Control, keys: Iterable[str]) -> None:
    if len(control.declared.keys() | keys) > MAX_EXPERIMENTS:
        raise InvalidInput(f"a deployment holds at most {MAX_EXPERIMENTS:,} experiments")
