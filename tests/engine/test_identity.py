"""Which ids are one person, for how long, and which ids are not trusted to be one."""

import random

import pytest

from orts_worker.counting import suspects
from orts_worker.counting.cells import MOST_VALUES
from orts_worker.messages.events import hash_ids
from tests.engine.rig import Rig
from tests.plain import HOUR, T0, conversion, exposure, link

DAY = 24 * HOUR


@pytest.fixture
def rig():
    rig = Rig()
    rig.apply("x")
    return rig


def totals(rig, until=T0 + 2 * DAY):
    rig.advance(until)
    found = {"A": (0, 0), "B": (0, 0)}
    for arms in rig.batches("x").values():
        found |= {arm: (found[arm][0] + n, found[arm][1] + c) for arm, (n, c) in arms.items()}
    return found


def pass_days(rig, days):
    for _ in range(days):
        rig.advance(rig.now + DAY)


def test_a_link_made_once_holds_for_as_long_as_its_unit_is_remembered_and_then_goes(rig):
    rig.send([link("device", "account", T0)])
    pass_days(rig, 80)
    rig.send([exposure("x", "A", "device", rig.now), conversion("buy", "account", rig.now)])
    pass_days(rig, 89)
    rig.restart()
    rig.send([exposure("x", "B", "account", rig.now)])
    assert totals(rig, rig.now + 2 * DAY) == {"A": (1, 1), "B": (0, 0)}
    pass_days(rig, 130)
    rig.checkpoint()
    assert not [name for name in rig.stored if name.startswith("join/") and name.count(".") == 2]


@pytest.mark.parametrize("order", [1, -1])
def test_accounts_that_share_a_device_stay_apart_and_the_first_has_its_anonymous_events(rig, order):
    events = [
        exposure("x", "A", "kiosk", T0),
        exposure("x", "B", "kiosk", T0 + HOUR, account="ann"),
        exposure("x", "B", "kiosk", T0 + 2 * HOUR, account="bob"),
        conversion("buy", "phone", T0 + 3 * HOUR, account="bob"),
    ]
    for event in events[::order]:
        rig.send([event])
        rig.events("x")
    assert totals(rig) == {"A": (1, 0), "B": (1, 1)}


def test_one_device_with_many_accounts_and_conversions(rig):
    rig.send([exposure("x", "AB"[n % 2], "kiosk", T0, account=f"user-{n}") for n in range(50)])
    rig.send([conversion("buy", "kiosk", T0 + n, account=f"user-{n % 40}") for n in range(10_000)])
    assert totals(rig) == {"A": (25, 20), "B": (25, 20)}


@pytest.mark.parametrize("signed_in", [True, False])
def test_a_busy_account_keeps_its_links(rig, signed_in):
    for n in range(300):
        own = [exposure("x", "B", f"session-{n}", T0 + n, **{"account": "ann"} if signed_in else {})]
        rig.send(own + [link(f"session-{n}", "ann", T0)] * (not signed_in))
    rig.send([conversion("buy", "ann", T0 + HOUR)])
    assert (totals(rig), rig.shard.distrusted) == ({"A": (0, 0), "B": (1, 1)}, [])


@pytest.mark.parametrize("signed_in", [True, False])
@pytest.mark.parametrize("size", [7, 1_000])
def test_an_id_that_many_visitors_share_is_distrusted_and_those_it_had_merged_are_parted(
    rig, signed_in, size
):
    events = []
    for n in range(120):
        more = {"account": "logged-out"} if signed_in else {}
        events += [exposure("x", "AB"[n % 2], f"u{n}", T0 + n, **more)]
        events += [conversion("buy", f"u{n}", T0 + n, **more)] * (n % 4 == 1)
        events += [link(f"u{n}", "logged-out", T0)] * (not signed_in)
    events += [
        conversion("buy", "laptop", T0 + HOUR, account="ann"),
        conversion("a", "u0", T0 + HOUR, account="ann"),
    ]
    random.Random(size).shuffle(events)
    for start in range(0, len(events), size):
        rig.send(events[start : start + size])
        rig.events("x")
    rig.restart()
    assert totals(rig) == {"A": (60, 1), "B": (60, 30)}
    assert rig.shard.distrusted == hash_ids(["logged-out"]).tolist()


def test_a_person_cannot_grow_without_bound(rig, monkeypatch):
    monkeypatch.setattr(suspects, "MOST_IDS", 200)
    rig.send([link(f"chain-{n}", f"chain-{n + 1}", T0) for n in range(150)])
    rig.send([link(f"star-{n}", "hub", T0) for n in range(201)])
    rig.send([exposure("x", "A", unit, T0) for unit in ("chain-0", "chain-150", "star-0", "star-1")])
    assert totals(rig)["A"] == (4, 0)


def test_a_user_id_given_as_a_segment_fills_nothing(rig):
    rig.apply("y", segments=["device", "user"])
    rig.send(
        [exposure("y", "A", f"u{n}", T0, device="phone", user=f"u{n}") for n in range(3_000)], T0 + 2 * DAY
    )
    (batch,) = rig.latest("y").values()
    assert (len(batch.segments), batch.arms["A"].exposures) == (MOST_VALUES + 1, 3_000)
    assert rig.shard.experiments["y"].progress().pooled_attributes == ["user"]


def test_a_shared_account_that_is_already_remembered_is_distrusted_all_the_same(rig):
    rig.send([exposure("x", "A", "first", T0, account="logged-out")])
    pass_days(rig, 12)
    for n in range(120):
        rig.send([exposure("x", "AB"[n % 2], f"u{n}", rig.now, account="logged-out")])
        rig.advance(rig.now + 3_000)
    assert totals(rig, rig.now + 2 * DAY) == {"A": (61, 0), "B": (60, 0)}


def test_an_alias_beside_each_login_does_not_make_an_account_suspect(rig):
    rig.send(
        [
            e
            for n in range(150)
            for e in (exposure("x", "A", f"d{n}", T0, account="ann"), link(f"d{n}", "ann", T0))
        ]
    )
    assert totals(rig)["A"] == (1, 0)


def test_an_import_keeps_links_that_are_older_than_any_on_its_new_shard(rig):
    other = Rig()
    other.apply("brief", remember="2d")
    rig.send([exposure("x", "A", "device", T0), link("device", "account", T0)])
    for each in (rig, other):
        pass_days(each, 40)
    other.import_(rig.export("x"))
    other.send([exposure("x", "B", "account", other.now)])
    assert totals(other, other.now + 2 * DAY)["B"] == (0, 0)
