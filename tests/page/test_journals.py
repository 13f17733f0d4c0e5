"""The batches that the page reads from a checkpoint, against the audit log."""

from contextlib import nullcontext
from types import SimpleNamespace

import msgspec
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from orts_worker.deciding.actions import Reset
from orts_worker.engine.head import folder_of
from orts_worker.stream.folding.published import Published
from orts_worker.stream.page import routes
from orts_worker.stream.page.journals import past_of, read_journals, whole_subject
from orts_worker.stream.settings import Settings
from tests.engine.rig import Rig, milliseconds, visitors
from tests.plain import HOUR, T0, conversion, exposure
from tests.views.shop import allocation_of, run, steady


class Checkpoint:
    """A store over a rig's checkpoint, which notes what is read."""

    def __init__(self, rig):
        rig.checkpoint()
        self.fields, self.read = rig.stored, []

    async def read_folder(self, folder, choose):
        self.read = list(
            choose({n: len(data) for n, data in self.fields.items() if n.startswith(f"{folder}/")})
        )
        return {name: self.fields[name] for name in self.read}


async def past(rig, key, most_bytes=None):
    return past_of(key, await read_journals([Checkpoint(rig)], key, most_bytes), with_metrics=True)


async def test_they_equal_the_highest_revisions_without_the_emptied_one():
    rig, key = Rig(), "eu/shop"
    metrics = {"sales/net": {"goal": "buy", "reward": "value"}}
    rig.apply(key, window="1h", grace="0", metrics=metrics, segments=["device"])
    for hour in range(40):
        rig.send(visitors(key, T0 + hour * HOUR, A=(5, hour % 3), B=(4, 0)))
    rig.send([exposure(key, "A", "moved", T0 + 41 * HOUR)])
    rig.advance(T0 + 50 * HOUR)
    rig.send([exposure(key, "B", "moved", T0 + 1), conversion("buy", "moved", T0 + 2, value=7.5)])
    audited = rig.latest(key)
    assert (audited[T0].revision, audited.pop(T0 + 41 * HOUR).arms) == (1, {})

    read = await past(rig, key)
    fields = "arms", "shares", "outcome", "reason", "metrics"
    assert read.whole
    assert {milliseconds(b.start): [getattr(b, f) for f in fields] for b in read.batches} == {
        start: [getattr(b, f) for f in fields] for start, b in audited.items()
    }
    rig.command(key, Reset())
    assert not (await past(rig, key)).batches


async def test_only_the_newest_pages_are_read_and_no_model():
    rig = run("e", steady("e", range(200), A=0.04, B=0.05))
    store = Checkpoint(rig)
    stored = await read_journals(
        [store], "e", 2 * len(rig.stored[f"{folder_of('e')}/decider/goal/page/1"]) + 50
    )
    assert not [name for name in store.read if "snapshot" in name or "model" in name]
    read = past_of("e", stored, with_metrics=False)
    assert not read.whole
    assert 64 <= len(read.starts) < 96
    assert read.starts == [(T0 + hour * HOUR) * 1000 for hour in range(200 - len(read.starts), 200)]


async def test_a_report_adds_what_the_journal_has_dropped():
    rig = run("e", steady("e", range(2_700), A=0.04), arms=["A"], policy="beta-ts")
    assert not (await past(rig, "e")).whole

    async def allocations(_):
        return {"e": allocation_of(rig, "e")}

    async def closed_batches(_):
        return rig.audit

    control = SimpleNamespace(
        declaration=rig.declared.get,
        allocations=allocations,
        closed_batches=closed_batches,
        stores=[Checkpoint(rig)],
    )
    assert (await whole_subject(control, "e")).past.starts == [
        (T0 + hour * HOUR) * 1000 for hour in range(2_700)
    ]


async def test_a_page_that_was_drawn_before_its_checkpoint_is_drawn_again_and_then_kept(monkeypatch):
    rig = run("e", steady("e", range(6), A=0.04, B=0.05))
    behind = Checkpoint(rig)
    rig.send(steady("e", [6], A=0.04, B=0.05))
    stores, published = [behind], Published()
    published.record(b"e", msgspec.json.encode(allocation_of(rig, "e")))
    published.caught_up()

    async def claimed_stores(*_):
        return stores

    monkeypatch.setattr(routes, "open_redis", nullcontext)
    monkeypatch.setattr(routes, "claimed_stores", claimed_stores)

    def process():
        app = web.Application()
        app.add_routes(routes.Page(Settings(), published).routes())
        return TestClient(TestServer(app))

    async def shown(client):
        return await (await client.get("/e/e", raise_for_status=True)).text()

    async with process() as early, process() as late:
        lagging = await shown(early)
        stores[0] = Checkpoint(rig)
        assert lagging != await shown(early) == await shown(late)
        stores[0].read = []
        await shown(early)
        assert not stores[0].read
