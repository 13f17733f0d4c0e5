"""Sends commands to a deployment's shards, and waits for their replies."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import msgspec
from aiokafka.errors import KafkaError
from redis.asyncio import Redis

from orts_worker.deciding.actions import Close, Disable, Reset, UserAction, check_arm
from orts_worker.engine.log.pieces import encode_in_pieces, packed
from orts_worker.engine.log.records import IMPORTING, Action, Chunk, Command, Record, Sync
from orts_worker.messages.errors import Failure, InvalidInput, LeftForNextWorker
from orts_worker.stream.clients.kafka import Outgoing, Sender
from orts_worker.stream.clients.redis import open_redis
from orts_worker.stream.clients.topics import create_missing_topics, open_admin, partition_counts
from orts_worker.stream.deployment.definitions import KnownDefinitions, open_definitions
from orts_worker.stream.deployment.preconditions import check_shard_count, check_topics
from orts_worker.stream.deployment.reader import DeploymentReader, Offsets
from orts_worker.stream.settings import Settings

# Long enough for a group to replace a worker that died.
_TAKEOVER_SECONDS = 25.0
_PROBE_SECONDS = 60.0
_SLOW_SECONDS = 3.0
_POLL_SECONDS = 0.01


class NoWorker(Failure):
    """No worker answers for a shard, as far as this Redis can tell."""


def new_command(key: str, action: Action) -> Command:
    """A command with no author, such as a `Sync`, which leaves nothing in the history."""
    return Command(secrets.token_hex(16), key, action)


class Control(DeploymentReader):
    """Changes a deployment by appending to its shard log. `open_control` makes one."""

    def __init__(
        self, settings: Settings, partitions: dict[str, int], redis: Redis, definitions: KnownDefinitions
    ) -> None:
        super().__init__(settings, partitions, redis, definitions)
        self.sender = Sender(settings)
        # Who makes the changes that go through this connection, and why.
        self.by: str | None = None
        self.reason: str | None = None
        # Whether a change has been sent. From then on a failure does not mean that nothing happened.
        self.change_sent = False
        # Told why a wait goes on.
        self.tell: Callable[[str], None] = lambda text: None

    def authored_command(self, key: str, action: Action) -> Command:
        """A command that the history will list with this connection's `by` and `reason`."""
        return msgspec.structs.replace(new_command(key, action), by=self.by, reason=self.reason)

    def note_change_sent(self) -> None:
        """Note that a change is about to be sent, so that a failure leaves its outcome unknown."""
        self.change_sent = True

    async def command(self, key: str, action: Action, after: Offsets | None = None) -> str:
        """Have the experiment's shard carry out an action, and return what it did once that is published.

        A shard carries out whatever is in its log, however old. That is safe for `Disable`. Any other
        user's action could take effect at a time that nobody chose, so a worker must first answer a probe.
        `Close`, `Reset` and `Sync` wait for the events up to `after`, by default all so far.
        """
        shard, command = self.shard_of(key), self.authored_command(key, action)
        disables = isinstance(action, Disable)
        if isinstance(action, Disable):
            await self._check_disable(key, action.arm)
        elif isinstance(action, UserAction):
            await self.require_worker(shard)
        if isinstance(action, Close | Reset | Sync):
            command.after = await self.event_ends() if after is None else after
        if not isinstance(action, Sync):
            self.note_change_sent()
        await self.append([(shard, command)])
        try:
            return await self.reply(shard, command.id, await_restart=self.change_sent and not disables)
        except NoWorker as absence:
            if not disables:
                raise
            raise LeftForNextWorker(
                f"{absence}. The command is stored, and the first worker to read it disables the arm. "
                "Until then routers keep the old shares"
            ) from None

    async def finish_import(self, key: str) -> None:
        """Have the shard count what is left of an import. Each step leaves room for other commands."""
        while await self.command(key, Sync(), after=[]) == IMPORTING:
            pass

    async def append(self, records: Sequence[tuple[int, Record]]) -> list[int]:
        return await self.sender.send(log_records(self.settings.log_topic, records))

    async def require_worker(self, shard: int) -> None:
        """Prove that a worker answers through this Redis. Its sign of life outlasts a `kill -9`."""
        probe = new_command("", Sync())
        try:
            await self.append([(shard, probe)])
            async with asyncio.timeout(_PROBE_SECONDS):
                await self.reply(shard, probe.id)
        except NoWorker as absence:
            raise NoWorker(f"nothing was done: {absence}") from None
        except TimeoutError:
            raise NoWorker("nothing was done: no worker answered in time; try `orts-worker doctor`") from None

    async def reply(self, shard: int, command: str, *, await_restart: bool = False) -> str:
        """Poll Redis for the reply to a command. A refusal raises `InvalidInput`.

        It waits while the shard has an owner, or may soon get one from among the other workers, and then
        raises `NoWorker`. With `await_restart` it also allows time for a worker to start.
        """
        store, told = self.stores[shard], False
        began = owned_at = time.monotonic()
        while True:
            # Asked first, since a worker may answer and then leave.
            owned = await store.has_owner()
            if stored := await store.reply_to(command):
                break
            now = time.monotonic()
            if owned:
                owned_at = now
            elif now > owned_at + _TAKEOVER_SECONDS or not (await_restart or await self.any_worker()):
                raise NoWorker(await self._absence())
            if not told and now > began + _SLOW_SECONDS:
                self.tell("Waiting for a worker to answer.")
                told = True
            await asyncio.sleep(min(0.25, max(_POLL_SECONDS, (now - began) / 20)))
        refused, text = msgspec.json.decode(stored, type=tuple[bool, str])
        if refused:
            raise InvalidInput(text)
        return text

    async def _absence(self) -> str:
        if await self.any_worker():
            return "no worker has taken over this experiment; look at the workers' logs"
        return await self.wrong_redis() or "no worker is running; start one with `orts-worker run`"

    async def _check_disable(self, key: str, arm: str) -> None:
        """Refuse here what the shard would refuse, since with no worker nobody would hear its reply."""
        arms = self.declaration(key).definition.arms
        check_arm(key, arm, arms)
        if await self.stores[self.shard_of(key)].has_owner():
            return
        allocation = (await self.allocations([key])).get(key)
        figures = allocation.arms if allocation else {}
        if all(other == arm or (other in figures and figures[other].state == "disabled") for other in arms):
            raise InvalidInput(f"{arm} is the last enabled arm of {key}, so it cannot be disabled")


@asynccontextmanager
async def open_control(
    settings: Settings, *, create: bool = False, check: bool = True
) -> AsyncIterator[Control]:
    """Connect to a deployment, and read its definitions. With `create`, missing topics are created."""
    try:
        async with AsyncExitStack() as stack:
            async with open_admin(settings) as admin:
                redis = await stack.enter_async_context(open_redis(settings))
                partitions = await (
                    create_missing_topics(admin, settings) if create else partition_counts(admin)
                )
            definitions = KnownDefinitions(settings.definitions_topic)
            if {settings.definitions_topic, settings.log_topic} <= partitions.keys():
                async with open_definitions(settings) as definitions:
                    await definitions.catch_up()
                    ids = await definitions.topic_ids([settings.log_topic])
                if check:
                    await check_topics(settings, redis, definitions.deployment, ids)
                    check_shard_count(definitions.deployment, partitions[settings.log_topic])
            control = Control(settings, partitions, redis, definitions)
            stack.push_async_callback(control.sender.close)
            yield control
    except (KafkaError, TimeoutError) as error:
        raise Failure(f"Kafka at {','.join(settings.kafka_brokers)} failed: {error!r}") from error


def log_records(topic: str, records: Iterable[tuple[int, Record]]) -> list[Outgoing]:
    """Encode each record for its shard."""
    return [
        Outgoing(topic, None, packed(piece) if isinstance(record, Chunk) else piece, shard)
        for shard, record in records
        for piece in encode_in_pieces(record, secrets.token_hex(8))
    ]
