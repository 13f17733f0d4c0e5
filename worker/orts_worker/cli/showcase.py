"""Sending simulated visitors to a deployment, with a live view of where they go."""

import asyncio
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import Popen
from typing import NamedTuple

from aiokafka import AIOKafkaProducer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from orts_worker.cli.embedded import LOOPBACK, embedded_servers, free_port, tethered, wait_until_listening
from orts_worker.cli.session import in_deployment, tell
from orts_worker.cli.visitors import STORIES, Shop, demo_definitions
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
from orts_worker.views import formats
from orts_worker.views.verdict import verdict

# The embedded broker hands out one record batch a fetch, so smaller sends would leave the worker behind.
_TICK_SECONDS = 0.25
_LINE_SECONDS = 2.0
_BAR = 30


class DemoWorker(NamedTuple):
    """The demo's worker process, with its log and the address of its page."""

    process: Popen[bytes]
    log: Path
    page: str


@contextmanager
def throwaway_deployment() -> Iterator[tuple[Settings, DemoWorker]]:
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
            wait_until_listening(process, settings.http_address[1], log, timeout=120)
            page = f"http://{settings.http}/"
            tell(f"The page is at {page} and Ctrl-C stops everything.")
            # The commands on the page would otherwise go to the default servers.
            variables = f"ORTS_KAFKA_BROKERS={servers.kafka} ORTS_REDIS_URL={servers.redis_url}"
            tell(f"To run its commands in another shell: export {variables}")
            yield settings, DemoWorker(process, log, page)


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
    worker: DemoWorker | None = None,
) -> None:
    definitions, shop = demo_definitions(batch), Shop(batch)
    newest, view = NewestAllocations(Allocation), _View(worker.page if worker else None)

    async def work(control: Control) -> None:
        await declare(control, changed(await plan(control, definitions)))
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
            if newest.latest.keys() >= STORIES.keys():
                visitors = max(1, round(visitors_per_second * _TICK_SECONDS))
                events = shop.events(visitors, newest.latest, wall.now())
                view.update(newest.latest, shop.base_rate, time.monotonic() - began)
                await control.sender.send(
                    [Outgoing(settings.sources[0], unit.encode(), event) for unit, event in events]
                )
            await tick

    with view.live, suppress(KeyboardInterrupt):
        in_deployment(settings, work, create=True)
    if not view.live.console.is_terminal:
        # There, Rich leaves the last line open.
        print()
    if worker and worker.process.poll() is not None:
        raise Failure(f"the worker stopped:\n{worker.log.read_text(errors='replace')[-2000:]}")


class _View:
    """Redrawn in place on a terminal. Elsewhere it prints lines now and then, and the last picture."""

    def __init__(self, page: str | None) -> None:
        waiting = Text("Waiting for the worker's first allocations...")
        self.live = Live(waiting, console=Console(markup=False), auto_refresh=False)
        self._page = page
        self._printed_at = 0.0

    def update(self, allocations: Mapping[str, Allocation], base_rate: float, elapsed: float) -> None:
        shown = [allocations[key] for key in STORIES]
        heading = f"{elapsed:.0f} s. The shop's own rate is now {base_rate:.1%}."
        link = f" Open {self._page}" if self._page else ""
        self.live.update(Group(Text(heading + link), *map(_picture, shown)), refresh=True)
        if not self.live.console.is_terminal and elapsed >= self._printed_at + _LINE_SECONDS:
            self._printed_at = elapsed
            print(heading, *map(_line, shown), sep="\n  ", flush=True)


def _picture(allocation: Allocation) -> RenderableType:
    bars = Table.grid(Column(width=8), Column(width=_BAR), Column(justify="right"), padding=(0, 1))
    for arm, share in allocation.shares.items():
        bars.add_row(arm, "█" * round(share * _BAR), formats.share(share))
    title = Text.assemble("\n", (allocation.experiment, "bold"), "  ", (_news(allocation), "yellow"))
    return Group(title, Text(allocation.description, "dim"), bars)


def _line(allocation: Allocation) -> str:
    shares = "  ".join(f"{arm} {share:3.0%}" for arm, share in allocation.shares.items())
    return f"{allocation.experiment:13}  {shares}  {_news(allocation)}"


def _news(allocation: Allocation) -> str:
    if allocation.segmentation and allocation.segmentation.summary:
        return allocation.segmentation.summary
    breaches = [
        f"The guard on {name} disabled {formats.names(metric.breached_outright)}."
        for name, metric in allocation.metrics.items()
        if metric.breached_outright
    ]
    return " ".join([*breaches, verdict(allocation).headline])
