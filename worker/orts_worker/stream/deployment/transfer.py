"""Taking an experiment's whole state out of a deployment, and putting it into one."""

import secrets
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from orts_worker.counting.parts import Part
from orts_worker.engine.exports import Export, SourceTopic
from orts_worker.engine.imports import split_import
from orts_worker.engine.log.records import Command, Import, Sync
from orts_worker.messages.errors import Failure
from orts_worker.stream import wall
from orts_worker.stream.deployment.control import Control, NoWorker, new_command
from orts_worker.stream.deployment.declaring import check_room, declare

# How far an import runs ahead of its shard's checkpoint. Another command waits for no more than this.
_BYTES_AHEAD = 16 << 20
# Two imports of a new key must agree on this, or each one's declaration would start the other's afresh.
_BORN_OF_IMPORT = 0


class Imported(NamedTuple):
    """Whether a worker has already published an import, and whether it waits for a backfill."""

    published: bool
    awaits_backfill: bool


async def export_experiment(control: Control, key: str) -> Export[Part]:
    """Return an experiment's state. With a worker running, it holds all that was produced before the call."""
    declaration, number, began = control.declaration(key), control.shard_of(key), wall.now()
    if await control.stores[number].has_owner():
        await control.command(key, Sync())
    shard = await control.stored_shard(number)
    if key not in shard.experiments or not declaration.continues(shard.experiments[key].declaration):
        raise Failure(
            f"no worker has taken up {key!r} yet, so it has no state; start one with `orts-worker run`"
        )
    watermark, ids = shard.head.watermark, control.deployment.topic_ids if control.deployment else {}
    read, time = watermark.positions(), min(watermark.time or 0, began)
    # An import that has had no backfill yet holds no more than its own export did.
    if end := shard.experiments[key].state.missing_from:
        read, time = read | end.offsets, min(time, end.time)
    sources = [SourceTopic(name, ids[name], offsets) for name, offsets in read.items() if name in ids]
    return Export(key, declaration, shard.export(key), time, sources)


async def _needs_backfill(control: Control, key: str) -> bool:
    """Whether an import would miss events, because workers have read them or will before it is whole."""
    if control.deployment is None:
        return False
    watermark = await control.stores[control.shard_of(key)].watermark()
    return any(watermark.read().values()) or await control.any_worker()


async def import_experiment(control: Control, export: Export[bytes]) -> Imported:
    """The state goes first, or it would replace a blank experiment to which ingest had sent events."""
    key, shard = export.experiment, control.shard_of(export.experiment)
    check_room(control, [key])
    existing = control.declared.get(key)
    born = existing.born if existing else _BORN_OF_IMPORT
    ids = await control.topic_ids(topic.name for topic in export.sources if topic.name in control.partitions)
    end, others = export.compared_with(ids)
    whole = Import(control.definitions.end - 1, born, dict(export.parts), end=end, other_ids=others)
    rows, action = split_import(key, whole, secrets.token_hex(8))
    ahead = 0
    for record in rows:
        await control.append([(shard, record)])
        if (ahead := ahead + len(record.data)) >= _BYTES_AHEAD:
            await _await_shard(control, shard, new_command("", Sync()))
            ahead = 0
    # Only now, since a worker may have started while the rows were sent.
    action.awaits_backfill = await _needs_backfill(control, key)
    control.note_change_sent()
    await _await_shard(control, shard, control.authored_command(key, action))
    if published := await declare(control, {key: replace(export.declaration, born=born)}):
        await control.finish_import(key)
    return Imported(published, action.awaits_backfill)


async def _await_shard(control: Control, shard: int, command: Command) -> None:
    """With no worker, the import waits in the log for the next."""
    await control.append([(shard, command)])
    with suppress(NoWorker):
        await control.reply(shard, command.id)
