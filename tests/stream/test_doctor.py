import re

import pytest

from orts_worker.stream.doctor.causes import why_none_counted
from tests.engine.rig import Rig
from tests.plain import HOUR, MINUTE, T0, conversion, counts, exposure, link
from tests.servers import LocalRedis, free_port, wait_for
from tests.stream.deployment import Deployment

pytestmark = pytest.mark.real_servers

ARMS = ["a", "b"]
NOW = T0 + 100 * HOUR


def sections(output):
    return {part.partition("\n")[0]: part for part in re.split(r"(?m)^(?=\S)", output)}


def visitors(key, number, time, goal=None, buyer="{}"):
    for n in range(number):
        yield exposure(key, ARMS[n % 2], f"{key}{n}", time(n))
        if goal and n % 30 == 1:
            yield conversion(goal, buyer.format(f"{key}{n}"), time(n))


@pytest.fixture(scope="module")
def said(real_servers, tmp_path_factory):
    keys = ["typo-goal", "other-ids", "checkout", "young", "small", "cold", "paused", "untidy"]
    experiments = {key: {"arms": ARMS, "goal": f"{key}-bought", "window": "1h"} for key in keys}
    experiments["untidy"]["grace"] = "1m"
    experiments |= dict.fromkeys(["cold", "moving"], {"arms": ARMS, "input": "counts"})  # noqa: RUF024
    experiments["by-id"] = {"arms": ARMS, "goal": "bought", "window": "1h", "segments": ["visitor"]}
    with Deployment(real_servers, tmp_path_factory.mktemp("doctor")) as deployment:
        deployment.event_topics(events=1)
        deployment.apply(experiments)
        deployment.send(
            [
                *visitors("small", 300, lambda n: T0 + n * HOUR // 4, "small-bought"),
                *visitors("untidy", 600, lambda n: NOW - HOUR - (n % 5 == 0) * 9 * MINUTE),
                *visitors("typo-goal", 60, lambda n: NOW, "typo-goal-bougth"),
                *visitors("other-ids", 1_000, lambda n: NOW, "other-ids-bought", "user-{}"),
                *visitors("chekout", 10, lambda n: NOW),
                *visitors("young", 300, lambda n: NOW, "young-bought"),
                *[exposure("young", "[red]\x1b[2J", "u", NOW)] * 50,
                *[exposure("by-id", ARMS[n % 2], f"v{n}", NOW) | {"visitor": f"v{n}"} for n in range(2_000)],
                *[link(f"v{n}", "kiosk-7", NOW) for n in range(200)],
                *[exposure("young", "a", "null", NOW)] * 3,
                counts("cold", T0, a=(50, 5), b=(50, 20)),
                counts("moving", T0, a=(5_000, 50), b=(5_000, 200)),
            ]
        )
        worker = deployment.start_worker()
        wait_for(lambda: worker.metric('orts_batches_fitted_total{experiment="moving"}'))
        deployment.run("pause", "paused")
        wait_for(lambda: worker.metric('orts_exposures_total{experiment="young"}') == 300)
        output = deployment.run("doctor").stdout
        assert "did you mean 'checkout'" in deployment.run("doctor", "chekout", status=2).stderr
        return sections(output)


@pytest.mark.parametrize(
    ("heading", "words"),
    [
        ("Kafka", "All 7 topics are there"),
        ("Workers", "All 2 shards have an owner"),
        ("Experiment typo-goal", "warning .*did you mean 'typo-goal-bougth'"),
        ("Experiment other-ids", "warning .*the same id"),
        ("Experiment checkout", "warning .*did you mean 'chekout'"),
        ("Experiment young", "Open batches hold 300 units.* 2026-01-09T07:00:00Z, in 3 hours"),
        ("Experiment young", "stay even until the first period"),
        ("Experiment small", r"warning +8\d\.\d% of the traffic .* `batch: \dd`"),
        ("Experiment cold", r"`warmup`\): “a” \(about 50 so far\)"),
        ("Experiment small", r"`warmup`\): “a” \(about 20 so far\)"),
        ("Experiment small", "Its latest exposure is dated 2026-01-08T02:45:00Z"),
        ("Experiment by-id", "warning .*'visitor' is past the limit"),
        ("Ids", "warning .*distrust 1 id .*'kiosk-7'"),
        ("Experiment paused", "It is paused"),
        ("Experiment moving", "ok +It is moving: “b” gets 99.0%"),
    ],
)
def test_it_says_why(said, heading, words):
    assert re.search(words, said[heading])


@pytest.mark.parametrize(
    ("delay", "words"),
    [
        (-5 * HOUR, "same id, or .* time zone"),
        (-HOUR, "^they are dated before .* time zone"),
        (5 * HOUR, "^after their unit's window.* time zone"),
    ],
)
def test_conversions_from_a_wrong_clock_are_not_blamed_on_ids_alone(delay, words):
    rig = Rig()
    rig.apply("x", window="1h")
    rig.send([exposure("x", "A", "u", NOW), conversion("buy", "u", NOW + delay)])
    assert re.search(words, why_none_counted(rig.events("x")))


def test_the_sample_shows_rejections_strangers_and_lateness(said):
    [text] = [text for heading, text in said.items() if heading.startswith("Topic")]
    assert "rejects 50 of them: " in text
    assert "placeholders, and are ignored: 'null' (3)" in text
    assert "\x1b" not in text
    assert "nobody has declared: 'chekout' (10)" in text
    assert re.search(r"grace of untidy \(1m\).*`grace: 9m`", text)


def test_it_names_a_topic_that_only_some_workers_read(deployment):
    deployment.event_topics(events=2, orders=1)
    deployment.apply({"shop": {"arms": ARMS, "goal": "buy"}})
    deployment.start_worker()
    deployment.start_worker(ORTS_EVENT_TOPICS=deployment.topic("events"))
    words = f"Only some workers read {deployment.topic('orders')}"
    wait_for(lambda: words in deployment.run("doctor", status=1).stdout, 60)


def test_among_very_many_strange_names_only_the_first_experiments_and_a_named_one_get_a_hint(deployment):
    deployment.event_topics(events=1)
    deployment.apply({f"shop-{n}": {"arms": ARMS, "goal": "buy"} for n in range(30)})
    deployment.send([exposure(f"eu.shop-{n}", "a", "u", NOW) for n in range(1_000)])
    deployment.start_worker()
    wait_for(lambda: len(deployment.run("status", "--json").stdout.splitlines()) == 30)

    def unhinted(*key):
        said = sections(deployment.run("doctor", *key, status=1).stdout)
        return [
            heading.split()[1] for heading, text in said.items() if "No usable exposure has come yet" in text
        ]

    keys = wait_for(unhinted)
    assert len(keys) < 15
    assert not unhinted(keys[0])


def test_it_names_each_server_that_is_away(deployment):
    deployment.configure(
        kafka_brokers=f"127.0.0.1:{free_port()}", redis_url=f"redis://127.0.0.1:{free_port()}"
    )
    said = sections(deployment.run("doctor", status=1).stdout)
    assert "problem" in said["Kafka"]
    assert "problem" in said["Redis"]


def test_it_faults_a_forgetful_redis_and_creates_nothing(deployment, tmp_path):
    with LocalRedis(tmp_path / "redis", {"appendonly": "no", "maxmemory-policy": "allkeys-lru"}) as redis:
        deployment.configure(redis_url=redis.url)
        said = sections(deployment.run("doctor", status=1).stdout)
    assert re.search(r"(?s)warning .*appendonly yes.*problem .*noeviction", said["Redis"])
    assert deployment.topic("shard-log") in said["Kafka"]
    assert "No worker" in said["Workers"]
    assert not deployment.has_topic("shard-log")
