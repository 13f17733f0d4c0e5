"""Taking an experiment's whole state out of a deployment, and putting it into one."""

from msgspec.structs import replace

from orts_worker.engine.exports import Export, dump_export
from orts_worker.engine.log.records import Import, Sync
from orts_worker.messages.errors import Failure
from orts_worker.stream import wall
from orts_worker.stream.deployment.control import Control, new_command
from orts_worker.stream.deployment.declaring import check_room, declare


async def export_experiment(control: Control, key: str) -> bytes:
    """With a worker running, it holds all that was produced before the call."""
    declaration = control.declaration(key)
    number = control.shard_of(key)
    if await control.stores[number].has_owner():
        await control.command(key, Sync())
    roster = (await control.stored_shard(number)).roster
    if key not in roster.experiments or not declaration.continues(roster.experiments[key].state.declaration):
        raise Failure(
            f"no worker has taken up {key!r} yet, so it has no state; start one with `orts-worker run`"
        )
    return dump_export(Export(key, declaration, roster.export(key)))


async def import_experiment(control: Control, export: Export) -> bool:
    """The state goes first, or it would replace a blank experiment to which ingest had sent events."""
    key = export.experiment
    check_room(control, [key])
    existing = control.declared.get(key)
    born = existing.born if existing else wall.now()
    command = new_command(key, Import(control.definitions.end - 1, born, export.parts))
    await control.append([(control.shard_of(key), command)])
    return await declare(control, {key: replace(export.declaration, born=born)})
