"""Sending simulated visitors to a deployment, with a live view of where they go."""

import asyncio
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import Popen
from typing import NamedTuple

from aiokafka import AIOKafkaProducer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from orts_worker.cli.embedded import LOOPBACK, embedded_servers, free_port, tethered
from orts_worker.cli.session import in_deployment, tell
from orts_worker.cli.status import in_full
from orts_worker.cli.visitors import EFFECTS, EXPERIMENT, Site, demo_definition
from orts_worker.client.compacted import follow_compacted
from orts_worker.client.newest import NewestAllocations
from orts_worker.messages.errors import Failure
from orts_worker.messages.outputs import Allocation
from orts_worker.stream import wall
from orts_worker.stream.clients.kafka import Outgoing
from orts_worker.stream.clients.topics import wanted_topics
from orts_worker.stream.deployment.control import Control
from orts_worker.stream.deployment.declaring import changed, declare, plan
from orts_worker.stream.settings import Settings

# The embedded broker hands out one record batch a fetch, so smaller sends would leave the worker behind.
_TICK_SECONDS = 0.25
_LINE_SECONDS = 2.0


class Worker(NamedTuple):
    process: Popen[bytes]
    log: Path


@contextmanager
def throwaway_deployment() -> Iterator[tuple[Settings, Worker]]:
    """Embedded servers and a worker. No ORTS_ variable applies, so it cannot touch a real deployment."""
    with embedded_servers() as servers, tempfile.TemporaryDirectory(prefix="orts-demo-") as folder:
        settings = Settings(
            kafka_brokers=(servers.kafka,), redis_url=servers.redis_url, http=f"{LOOPBACK}:{free_port()}"
        )
        asyncio.run(mention_topics(settings))
        flags = ["--kafka-brokers", servers.kafka, "--redis-url", servers.redis_url, "--http", settings.http]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("ORTS_")}
        log = Path(folder, "worker.log")
        with tethered([sys.executable, "-m", "orts_worker", "run", *flags], log, environment) as process:
            tell(
                f"The worker serves http://{settings.http}/experiments and /metrics. Ctrl-C stops everything."
            )
            yield settings, Worker(process, log)


async def mention_topics(settings: Settings) -> None:
    """The embedded broker cannot be asked to create a topic, but creates any that a client names."""
    async with AIOKafkaProducer(**settings.kafka_options()) as producer:
        for topic in wanted_topics(settings):
            await producer.partitions_for(topic)


def show(
    settings: Settings,
    seconds: float | None,
    visitors_per_second: int,
    batch: str,
    worker: Worker | None = None,
) -> None:
    definition = demo_definition(batch)
    site, newest, view = Site(definition), NewestAllocations(Allocation), _View()

    async def work(control: Control) -> None:
        await declare(control, changed(await plan(control, {EXPERIMENT: definition})))
        following = follow_compacted(settings.allocations_topic, newest, **settings.kafka_options())
        async with asyncio.TaskGroup() as tasks:
            follower = tasks.create_task(following)
            await send_visitors(control)
            follower.cancel()

    async def send_visitors(control: Control) -> None:
        began = time.monotonic()
        while seconds is None or time.monotonic() < began + seconds:
            if worker and worker.process.poll() is not None:
                return
            tick = asyncio.ensure_future(asyncio.sleep(_TICK_SECONDS))
            if allocation := newest.held.get(EXPERIMENT):
                events = site.events(
                    max(1, round(visitors_per_second * _TICK_SECONDS)), allocation.shares, wall.now()
                )
                await control.sender.send(
                    [Outgoing(settings.sources[0], unit.encode(), event) for unit, event in events]
                )
            view.update(allocation, site.base_rate, time.monotonic() - began)
            await tick

    with view.live, suppress(KeyboardInterrupt):
        in_deployment(settings, work, create=True)
    if not view.live.console.is_terminal:
        # There, Rich leaves the last line open.
        print()
    if worker and worker.process.poll() is not None:
        raise Failure(f"the worker stopped:\n{worker.log.read_text(errors='replace')[-2000:]}")


class _View:
    """Redrawn in place on a terminal. Elsewhere it prints a line now and then, and the last picture."""

    def __init__(self) -> None:
        self.live = Live(console=Console(markup=False), auto_refresh=False)
        self._printed_at = 0.0

    def update(self, allocation: Allocation | None, base_rate: float, elapsed: float) -> None:
        best = max(EFFECTS, key=EFFECTS.__getitem__)
        picture: RenderableType = Text("Waiting for the worker's first allocation...")
        if allocation:
            story = (
                f"{elapsed:.0f} s. The site's rate, now {base_rate:.1%}, keeps jumping. {best} is truly best."
            )
            picture = Group(Text(story), Text(), in_full(allocation, bars=True))
            if not self.live.console.is_terminal and elapsed >= self._printed_at + _LINE_SECONDS:
                self._printed_at = elapsed
                shares = "  ".join(f"{arm} {share:4.0%}" for arm, share in allocation.shares.items())
                print(f"{elapsed:4.0f} s  site rate {base_rate:5.1%}  {shares}", flush=True)
        self.live.update(picture, refresh=True)
