"""No sequence of events, changes and commands crashes the fold or publishes invalid shares."""

import contextlib
import random
from operator import attrgetter

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from orts_worker.counting import identity, runs, suspects
from orts_worker.deciding import actions, decider, journal
from orts_worker.engine.log.records import Backfilled
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.times import to_datetime
from tests.engine.rig import Rig, assert_valid
from tests.plain import HOUR, MINUTE, T0, conversion, exposure, link

ARMS = "ABCDEFGH"
KEYS = ["one", "two"]
KINDS = [
    {},
    {"reward": "value", "cap": 50},
    {"reward": "value", "policy": "discounted-ts", "goal": "other"},
    {"policy": "full-ts", "prior": "flat"},
    {"policy": "beta-ts", "warm_start": {"A": [3, 30]}},
    {"segments": ["device"], "reward": "value", "subtract": "other"},
    {"segments": ["device"], "per_segment": True, "better": "lower"},
    {"input": "counts"},
    {"input": "counts", "prior": 1000, "decay": "auto"},
    {"input": "counts", "reward": "value"},
    {"input": "counts", "policy": "discounted-ts"},
]

METRICS = {
    "others": {"goal": "other", "window": "2h", "better": "lower", "guard": 0.1},
    "revenue": {"goal": "buy", "reward": "value"},
}

keys, seeds = st.sampled_from(KEYS), st.integers(0, 2**32).map(random.Random)


@pytest.fixture(autouse=True, scope="module")
def low_limits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs, "_SMALL_RUN", 1)
        patch.setattr(runs, "LARGEST_RUN", 64)
        patch.setattr(suspects, "MOST_IDS", 12)
        patch.setattr(identity, "MOST_EXPOSED_IDS", 6)
        patch.setattr(decider, "MAX_ARM_SLOTS", 6)
        for name in ("_STEPS_PER_PAGE", "_SNAPSHOT_GAP", "_LEAST_PAGES", "_MOST_PAGES"):
            patch.setattr(journal, name, 4)
        yield


def random_settings(rng, now):
    arms = rng.sample(ARMS[: rng.choice([4, 8])], rng.choice([1, 2, 3, 3, 4]))
    batch, window = rng.choice([30, 60, 90]), rng.choice([0, 60, 120])
    return {
        "arms": arms,
        "batch": f"{batch}m",
        "window": f"{window}m",
        "grace": "0",
        "remember": rng.choice([None, "210m", "5h"]),
        "lateness": rng.choice(["0", "1h", "7d"]),
        "metrics": dict(rng.sample(list(METRICS.items()), rng.randrange(3))),
        "decay": rng.choice([0, 0.5]),
        "floor": rng.choice([None, 0, 1 / len(arms)]),
        "aggressiveness": rng.choice([0, 1, 1e15]),
        "warmup": rng.choice([0, 0, 100]),
        "provisional": rng.random() < 0.7,
        "rules": {"act": rng.random() < 0.7, "hold": 1, "drop_below": 0.2, "stop_above": 0.9, "max_loss": 9},
        "ends": rng.choice([None, None, None, to_datetime((now + 3 * HOUR) * 1000)]),
    }


def random_counts(rng, key, arms, time):
    cells = {}
    for arm in rng.sample(arms, rng.randint(1, len(arms))):
        exposures = rng.choice([0, 1, 1000, 1000, 10**15])
        conversions = rng.choice([0, exposures // 10, exposures // 3, exposures])
        value = rng.choice([0, 1, 1e15])
        sums = {"value_sum": conversions * value, "value_sum_squares": conversions * value**2}
        cells[arm] = {"exposures": exposures, "conversions": conversions, **sums}
    return {"type": "counts", "experiment": key, "time": time // HOUR * HOUR, "arms": cells}


def random_traffic(rng, key, arms, now):
    for _ in range(rng.choice([3, 60])):
        arm, unit, time = rng.choice(arms), f"u{rng.randrange(150)}", now + rng.randint(-6, 2) * 15 * MINUTE
        signed_in = {"account": f"a{rng.randrange(30)}"} if rng.random() < 0.2 else {}
        time -= rng.choice([0, 0, 0, 4 * HOUR])
        yield exposure(key, arm, unit, time, device=rng.choice("xyz"), **signed_in)
        if rng.random() < 0.1 + 0.2 * ARMS.index(arm):
            yield conversion(rng.choice(["buy", "other"]), unit, time, value=rng.choice([0, 3, 1e15]))
        if rng.random() < 0.1:
            yield link(unit, f"u{rng.randrange(150)}", time - rng.randrange(3 * HOUR))


class Life(RuleBasedStateMachine):
    """`rig` restarts at random and checkpoints at every step. Its log is folded once more with neither."""

    def __init__(self):
        super().__init__()
        self.rig, self.kinds, self.exports = Rig(), {}, []

    @initialize(rng=seeds)
    def begin(self, rng):
        for key in KEYS:
            self.apply(key, rng)

    @rule(key=keys, rng=seeds)
    def apply(self, key, rng):
        if not self.rig.declared.get(key):
            self.kinds[key] = rng.choice(KINDS)
        self.rig.apply(key, **random_settings(rng, self.rig.now) | self.kinds[key])

    @rule(key=keys, rng=seeds)
    def remove_and_declare(self, key, rng):
        self.rig.declare(key, None)
        assert self.rig.allocation(key) is None
        self.apply(key, rng)

    @rule(rng=seeds)
    def traffic(self, rng):
        rig = self.rig
        for _ in range(rng.choice([1, 3, 6])):
            for key, declaration in rig.declared.items():
                arms = [*declaration.definition.arms, *declaration.retired]
                if declaration.definition.input == "counts":
                    rig.send([random_counts(rng, key, arms, rig.now + rng.choice([0, 0, -5 * HOUR]))])
                else:
                    rig.send(list(random_traffic(rng, key, arms, rig.now)))
                rng.choice([rig.checkpoint, rig.crash, lambda: None])()
            rig.advance(rig.now + rng.choice([0, 20 * MINUTE, HOUR, 2 * HOUR]))

    @rule(rng=seeds)
    def commands(self, rng):
        key = rng.choice(KEYS)
        for _ in range(3):
            arm = rng.choice([*self.rig.declared[key].definition.arms, rng.choice(ARMS)])
            start = T0 + rng.choice([0, 3, 8]) * HOUR
            exclusion = actions.Exclude(start * 1000, (start + 3 * HOUR) * 1000, rng.choice([None, arm]))
            choices = [actions.Close(), actions.Reset(rng.choice([None, arm])), actions.Conclude(arm)]
            choices += [actions.Enable(arm), actions.Disable(arm), actions.Disable(arm)]
            choices += [actions.Pause(), actions.Resume(), exclusion, actions.Include(exclusion)]
            with contextlib.suppress(InvalidInput):
                self.rig.command(key, rng.choice(choices))
            self.shares_are_valid_and_versions_grow()

    @rule(key=keys)
    def export(self, key):
        self.exports.append((key, self.kinds[key], self.rig.export(key)))

    @precondition(lambda self: self.exports)
    @rule(rng=seeds, finish=st.booleans(), topic_id=st.sampled_from([None, None, "mirror", "another"]))
    def import_(self, rng, finish, topic_id):
        key, kind, data = rng.choice(self.exports)
        self.rig.topic_id = topic_id or self.rig.topic_id
        self.rig.import_(data, finish=finish)
        if finish:
            self.kinds[key] = kind
        else:
            self.traffic(rng)
            self.apply(key, rng)

    @rule(key=keys, finish=st.booleans())
    def backfill(self, key, finish):
        self.rig.backfill(key, str(len(self.rig.log)))
        if finish:
            self.rig.command(key, Backfilled(0))

    @rule(key=keys)
    def a_recount_changes_nothing(self, key):
        """An import counts every unit again, and would amend any batch that the running sums have wrong."""
        self.rig.command(key, Backfilled(0))
        before, other = self.rig.allocation(key), Rig()
        other.import_(self.rig.export(key), finish=False)
        other.command(key, Backfilled(0))
        # Under these low limits, links that come in another order can make other ids suspect.
        if other.shard.distrusted == self.rig.shard.distrusted:
            assert (other.audit, other.allocation(key)["open"]) == ([], before["open"])
            assert other.allocation(key)["events"] == before["events"]

    @rule()
    def restart(self):
        self.rig.restart()

    @invariant()
    def shares_are_valid_and_versions_grow(self):
        for key, own in self.rig.shard.experiments.items():
            allocation = self.rig.allocation(key)
            assert_valid(allocation, own.definition)
            enabled = set(own.definition.arms) - set(own.decider.state.steering.disabled)
            assert not enabled or all(arm in enabled for arm, share in allocation["shares"].items() if share)
            versions = [message["version"] for message in self.rig.published[key] if message]
            assert versions == sorted(set(versions))

    def teardown(self):
        rig, unbroken = self.rig, Rig()
        rig.advance(rig.now + 10 * HOUR)
        for data, time in rig.log:
            unbroken.fold(data, time)
        for key in rig.shard.experiments:
            assert unbroken.allocation(key) == rig.allocation(key)
        assert all(0 <= c.conversions <= c.exposures for batch in rig.audit for c in batch.arms.values())
        by_key = attrgetter("experiment")
        assert sorted(unbroken.audit, key=by_key) == sorted(rig.audit, key=by_key)


TestLife = Life.TestCase
TestLife.settings = settings(max_examples=40, stateful_step_count=20, phases=[Phase.generate])
