"""Whether Kafka and Redis answer, and are set up to lose nothing."""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any

from redis.exceptions import ResponseError

from orts_worker.stream.clients import topics
from orts_worker.stream.clients.redis import open_redis, server_info
from orts_worker.stream.deployment.preconditions import check_eviction
from orts_worker.stream.settings import Settings
from orts_worker.views.findings import Finding

_NEARLY_FULL = 0.8
_MOST_WARNINGS = 1_000


async def examine_kafka(settings: Settings) -> AsyncIterator[Finding]:
    async with topics.open_admin(settings) as admin:
        brokers = len((await admin.describe_cluster())["brokers"])
        yield Finding("ok", f"Connected. Brokers: {brokers}.")
        wanted = topics.wanted_topics(settings)
        used = {*wanted, *settings.sources}
        found = {t["topic"]: t["partitions"] for t in await admin.describe_topics() if t["topic"] in used}
        if cause := topics.missing_event_topic(settings, await topics.partition_counts(admin)):
            yield Finding("problem", f"{cause}.")
        elif missing := [topic for topic in wanted if not found.get(topic)]:
            yield Finding("warning", f"Missing topics: {', '.join(missing)}. `apply` and `run` create them.")
        else:
            # With nothing to create, this makes just the checks that a worker makes at its start.
            with _warnings_of(topics.log) as warnings:
                await topics.create_missing_topics(admin, settings)
            for warning in warnings:
                yield Finding("warning", f"{warning.getMessage()}.")
            yield Finding("ok", f"All {len(used)} topics are there, and a worker may use them.")
        for topic, partitions in sorted(found.items()):
            if any(partition["leader"] < 0 for partition in partitions):
                yield Finding("problem", f"{topic} has a partition with no leader.")
            elif brokers > 1 and any(len(partition["isr"]) < 2 for partition in partitions):
                yield Finding("warning", f"{topic} has a partition that only one broker holds.")


async def examine_redis(settings: Settings) -> AsyncIterator[Finding]:
    async with open_redis(settings) as redis:
        yield Finding("ok", "Connected.")
        try:
            primaries = await server_info(redis, "default")
        except ResponseError:
            yield Finding("note", "It does not answer INFO, so its settings were not checked.")
            return
        for finding in dict.fromkeys(each for info in primaries for each in _redis_settings(info)):
            yield finding
        await check_eviction(redis)


def _redis_settings(info: dict[str, Any]) -> Iterator[Finding]:
    if info.get("role") == "slave":
        yield Finding("problem", "It is a replica, which takes no writes. Name the master.")
    if info.get("aof_enabled") == 0:
        yield Finding(
            "warning",
            "It keeps no append-only file, so after its restart the workers must recompute from the shard "
            "log, and cannot once that has expired. Set `appendonly yes`.",
        )
    elif info.get("aof_last_write_status") == "err":
        yield Finding("problem", "It cannot write its append-only file. Look at its disk.")
    used, most = info.get("used_memory", 0), info.get("maxmemory", 0)
    if most and used > _NEARLY_FULL * most:
        yield Finding("warning", f"It uses {used / most:.0%} of maxmemory. At 100% the workers wait.")


@contextmanager
def _warnings_of(log: logging.Logger) -> Iterator[list[logging.LogRecord]]:
    log.addHandler(handler := BufferingHandler(_MOST_WARNINGS))
    try:
        yield handler.buffer
    finally:
        log.removeHandler(handler)
