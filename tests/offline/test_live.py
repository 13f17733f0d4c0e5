"""`send` and `report`, against a worker."""

import json
import random
from unittest.mock import AsyncMock

import pytest
from redis import Redis
from typer.testing import CliRunner

from orts_worker.cli.main import app
from orts_worker.messages.errors import InvalidInput, OutcomeUnknown
from orts_worker.stream.clients.kafka import BulkSender
from tests.engine.test_samples import SAMPLES, sample
from tests.offline.test_measures import by_device, counts_of
from tests.plain import HOUR, T0, conversion, exposure, plain_join, untidy_stream
from tests.servers import wait_for
from tests.stream.deployment import Deployment

ARMS = ["control", "green"]
EXPERIMENTS = {
    # With no grace, an event that `send` let fall behind would be late.
    "checkout": {"arms": ARMS, "goal": "purchase", "window": "2h", "grace": "0s"},
    "banner": {"arms": ["A", "B"], "input": "counts"},
    "headline": {"arms": ["A", "B"], "goal": "click"},
}
SHOP = {"arms": ["A", "B"], "goal": "order", "segments": ["device"]}
SHOP["metrics"] = {"big": {"goal": "order", "where": {"amount": ">50"}}}


@pytest.fixture(scope="module")
def live(servers, tmp_path_factory):
    with Deployment(servers, tmp_path_factory.mktemp("live")) as deployment:
        deployment.event_topics(events=4)
        deployment.apply(EXPERIMENTS)
        deployment.start_worker()
        yield deployment


@pytest.fixture
def command(live, monkeypatch):
    """In this process, which saves each command's imports."""
    for name, value in live.environment.items():
        monkeypatch.setenv(name, value)

    def command(*arguments):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return command


def test_a_shuffled_file_is_counted_in_full_and_refused_once_closed(live, command, write):
    events = untidy_stream(20_000, ["checkout"], ARMS, "purchase", hours=24, window=2 * HOUR)
    expected = plain_join(events, "checkout", ARMS, "purchase", HOUR, 2 * HOUR)
    random.Random(0).shuffle(events)
    assert f"Sent {len(events):,} events" in command("send", write("e.jsonl", events))
    wait_for(lambda: live.batches("checkout"))
    command("close", "checkout", "--yes")
    assert live.batches("checkout") == expected
    counts = json.loads(command("status", "checkout", "--json"))["events"]
    assert counts["late_exposures"] == 0

    with pytest.raises(InvalidInput, match=r"are final.*Nothing was sent.*replay"):
        command("send", "e.jsonl")
    orders = [conversion("purchase", "u", time) for time in (T0 + 48 * HOUR, T0, T0 + 1)]
    with pytest.raises(InvalidInput, match=r"'checkout' until .* so 2 events would be late"):
        command("send", write("orders.jsonl", [*orders, conversion("unknown", "u", T0)]))
    assert len(live.read("events")) == len(events)

    page = command("report", "checkout")
    assert f"{len(expected)} batches" in page
    assert "closed" in page


def test_exposures_sent_before_their_conversions_lose_nothing(servers, tmp_path, monkeypatch, write):
    """Their batches have closed by the time the conversions come, with the columns that are declared."""

    def send(name, header, rows):
        text = "\n".join([header, *(",".join(map(str, row)) for row in rows)])
        return CliRunner().invoke(app, ["send", write(name, text)], catch_exceptions=False)

    with Deployment(servers, tmp_path) as shop:
        shop.event_topics(events=1)
        shop.apply({"shop": SHOP})
        shop.start_worker()
        for name, value in shop.environment.items():
            monkeypatch.setenv(name, value)
        seen = [(f"u{n}", "AB"[n % 2], "tv" if n < 8 else "car", T0 + n * HOUR) for n in range(400)]
        with pytest.raises(InvalidInput, match="in one call"):
            send("seen.csv", "user,arm,device,time", seen)
        send("seen.csv", "user,arm,device,time", seen[:100])
        wait_for(lambda: shop.batches("shop"))
        send("orders.csv", "user,time,amount", [(f"u{n}", T0 + n * HOUR + 1, n) for n in range(0, 100, 2)])
        CliRunner().invoke(app, ["close", "shop", "--yes"], catch_exceptions=False)
        status = json.loads(CliRunner().invoke(app, ["status", "shop", "--json"]).stdout)
    assert counts_of(status["arms"]) == {"A": (50, 50), "B": (50, 0)}
    assert counts_of(status["metrics"]["big"]["arms"])["A"] == (50, 24)
    assert by_device(status)["tv"] == {"A": (4, 4), "B": (4, 0)}


def test_a_batch_that_format_1_closed_is_final_before_any_worker_has_started(
    servers, tmp_path, monkeypatch, write
):
    with Deployment(servers, tmp_path, shards=1) as shop, Redis.from_url(servers.redis_url) as redis:
        shop.event_topics(events=1)
        shop.apply({"shop": {"arms": ["A", "B"], "goal": "buy"}})
        redis.hset(f"{shop.name}:{{0}}:state", mapping=sample("checkpoint", SAMPLES / "format-1"))
        for name, value in shop.environment.items():
            monkeypatch.setenv(name, value)
        late = write("late.jsonl", [exposure("shop", "A", "u", T0)])
        with pytest.raises(InvalidInput, match="are final"):
            CliRunner().invoke(app, ["send", late], catch_exceptions=False)


def test_counts_sent_twice_count_once(live, command, write):
    write("c.csv", "date,arm,visitors,clicks\n2024-03-02,A,100,9\n2024-03-01,A,100,5\n2024-03-01,B,90,7\n")
    for _ in range(2):
        command("send", "c.csv", "--experiment", "banner")
    start = 1_709_251_200_000
    expected = {start: {"A": (100, 5), "B": (90, 7)}, start + 24 * HOUR: {"A": (100, 9)}}
    wait_for(lambda: live.batches("banner") == expected)
    assert not live.read("rejected")


def test_outcomes_with_no_times_are_sent_as_of_now(live, command, write):
    command("send", write("headline.csv", "arm,clicked\nA,1\nA,0\nB,0\n"))
    command("close", "headline", "--yes")
    assert list(live.batches("headline").values()) == [{"A": (2, 1), "B": (1, 0)}]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("banner.csv", "arm,visitors,clicks\nC,9,1\n", "no arm 'C'"),
        ("banner.csv", "arm,clicked\nA,1\n", "input: counts"),
        ("other.csv", "arm,visitors,clicks\nA,9,1\n", "--experiment"),
        ("banner.csv", "date,arm,visitors,clicks\n2099-01-01,A,9,1\n", "future"),
        ("orders.csv", f"user,time\n1,{T0}\n", "choose among 'click', 'purchase' with --goal"),
    ],
)
def test_what_the_worker_would_not_count_is_not_sent(command, write, name, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        command("send", write(name, text))


def test_a_failure_midway_is_not_taken_for_nothing_sent(command, write, monkeypatch):
    monkeypatch.setattr(BulkSender, "send", AsyncMock(side_effect=TimeoutError))
    with pytest.raises(OutcomeUnknown, match="may have taken effect"):
        command("send", write("headline.csv", "arm,clicked\nA,1\n"))


def test_sent_text_stays_text(live, command, write):
    live.apply(EXPERIMENTS | {"odd": {"arms": ['a"b', "c"], "goal": "odd"}})
    unit = 'x","id":null,"value":null\\é'
    events = [{"type": "exposure", "experiment": "odd", "arm": 'a"b', "unit": unit}]
    events += [
        {"type": "link", "unit": unit, "other": "y"},
        {"type": "conversion", "goal": "odd", "unit": "y"},
    ]
    command("send", write("odd.jsonl", events))
    command("close", "odd", "--yes")
    arm = json.loads(command("status", "odd", "--json"))["arms"]['a"b']
    assert (arm["exposures"], arm["conversions"]) == (1, 1)
