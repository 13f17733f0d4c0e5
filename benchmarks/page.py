"""What the page costs at large sizes, beside `/experiments`, which only encodes the same allocations.

python -m benchmarks.page [--experiments 5000] [--arms 200] [--batches 1000]

"held" is the most CPU time that the process spent between two turns of the event loop.
"""

import argparse
import asyncio
import gc
import sys
import time
import uuid

import aiohttp
import uvloop
from msgspec.structs import replace

from orts_worker.connections.fields import Secret
from orts_worker.stream.clients.redis import open_redis
from orts_worker.stream.deployment.store import Store
from orts_worker.stream.folding.published import Published
from orts_worker.stream.http import listening, read_only_routes
from orts_worker.stream.settings import Settings
from tests.engine.rig import Rig
from tests.plain import HOUR, T0
from tests.servers import best_servers, free_port
from tests.views.shop import CHECKOUT, allocation_of, checkout_hour, steady


def build(options):
    rig, arms = Rig(), [f"headline-{number}" for number in range(options.arms)]
    rig.apply("checkout", **CHECKOUT)
    rig.apply("wide", arms=arms, input="counts", policy="beta-ts")
    rig.now = T0 + options.batches * HOUR
    rig.send([checkout_hour("checkout", hour) for hour in range(14 * 24)])
    rig.send(steady("wide", range(options.batches), 500, **dict.fromkeys(arms, 0.05)))
    checkout, published = allocation_of(rig, "checkout"), Published()
    published.latest = {
        f"e{n}": replace(checkout, experiment=f"e{n}") for n in range(options.experiments - 2)
    }
    published.latest |= {"checkout": checkout, "wide": allocation_of(rig, "wide")}
    published.loaded.set()
    return rig.stored, published


async def measure(session, label, path):
    async def fetch():
        async with session.get(path, raise_for_status=True) as response:
            return len(await response.read())

    began = turned = time.process_time()
    fetching, held = asyncio.ensure_future(fetch()), 0.0
    while not fetching.done():
        await asyncio.wait([fetching], timeout=0.002)
        held, turned = max(held, time.process_time() - turned), time.process_time()
    cpu, size = turned - began, fetching.result()
    print(
        f"{label:34} {cpu * 1e3:6.0f} ms of CPU  held {held * 1e3:4.0f} ms  {size / 1e3:8,.0f} kB", flush=True
    )


async def run(redis_url, options):
    stored, published = build(options)
    settings = Settings(
        name=f"page-{uuid.uuid4().hex[:8]}", redis_url=Secret(redis_url), http=f"127.0.0.1:{free_port()}"
    )
    # As a worker tunes them.
    gc.set_threshold(200_000)
    sys.setswitchinterval(0.002)
    async with (
        open_redis(settings) as redis,
        listening(settings, read_only_routes(settings, published)),
        aiohttp.ClientSession(f"http://{settings.http}") as session,
    ):
        store = Store(redis, settings.name, 0)
        await store.claim()
        await store.checkpoint(stored, {}, None)
        for label, path in (
            ("/experiments", "/experiments"),
            ("the list, all new", "/"),
            ("the list again", "/"),
            ("a search", "/?q=e49"),
            ("3 arms, 2 weeks, after a close", "/e/checkout"),
            ("the same again", "/e/checkout"),
            (f"{options.arms} arms, after a close", "/e/wide"),
            ("the same again", "/e/wide"),
            ("its CSV", "/e/wide?format=csv"),
        ):
            await measure(session, label, path)
        await store.erase()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--experiments", type=int, default=5_000)
    parser.add_argument("--arms", type=int, default=200)
    parser.add_argument("--batches", type=int, default=1_000)
    options = parser.parse_args()
    with best_servers() as servers:
        uvloop.run(run(servers.redis_url, options))


if __name__ == "__main__":
    main()
