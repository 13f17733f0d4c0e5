"""The counting rules written the obvious way, and a stream that tries them all."""

import math
import random
from collections import defaultdict

from xxhash import xxh3_64_intdigest

SECOND = 1_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
# A Monday at midnight. Times here are in milliseconds.
T0 = 1_767_571_200_000


def exposure(experiment, arm, unit, time, **more):
    return {"type": "exposure", "experiment": experiment, "arm": arm, "unit": unit, "time": time, **more}


def conversion(goal, unit, time, **more):
    return {"type": "conversion", "goal": goal, "unit": unit, "time": time, **more}


def link(unit, other, time):
    return {"type": "link", "unit": unit, "other": other, "time": time}


def counts(experiment, time, **arms):
    cells = {arm: {"exposures": n, "conversions": c} for arm, (n, c) in arms.items()}
    return {"type": "counts", "experiment": experiment, "time": time, "arms": cells}


def plain_join(events, key, arms, goal, batch, window, remember=90 * 24 * HOUR):
    """{batch start: {arm: (exposures, conversions)}}"""
    bought, again_at, batches = defaultdict(list), {}, defaultdict(dict)
    for e in events:
        if e["type"] == "conversion" and e["goal"] == goal and e.get("experiment", key) == key:
            bought[str(e["unit"])].append(e["time"])
    seen = [e for e in events if e["type"] == "exposure" and e["experiment"] == key]
    for e in sorted(seen, key=lambda e: (e["time"], arms.index(e["arm"]))):
        unit, start = str(e["unit"]), e["time"] // batch * batch
        if e["time"] >= again_at.get(unit, 0):
            again_at[unit] = start + remember
            n, c = batches[start].get(e["arm"], (0, 0))
            batches[start][e["arm"]] = n + 1, c + any(0 <= t - e["time"] <= window for t in bought[unit])
    return dict(batches)


def people_of(events):
    """A function that gives an event's person. A device belongs to the first account that signed in on it."""
    parent = {}

    def root(name):
        return root(parent[name]) if name in parent else name

    logins = [e for e in events if "account" in e]
    logins.sort(key=lambda e: (e["time"] // SECOND, xxh3_64_intdigest(e["account"].encode())), reverse=True)
    owners = {e["unit"]: e["account"] for e in logins}
    for one, other in [*owners.items(), *((e["unit"], e["other"]) for e in events if e["type"] == "link")]:
        if root(one) != root(other):
            parent[root(one)] = root(other)
    return lambda event: root(event.get("account", event["unit"]))


def plain_rewards(events, key, arms, goal, terms, remember, cap=math.inf, subtract=None, cell=None):
    """The same join with links, values and lateness: {batch start: {arm: [each unit's value, or None]}}

    `terms(time)` gives the start of that time's batch and its window. An event's `final` is the time before
    which all batches were final when it arrived. With `cell`, arms are keyed by `(cell(exposure), arm)`.
    """
    person = people_of(events)
    bought, again_at, batches = defaultdict(list), {}, defaultdict(lambda: defaultdict(list))
    for number, e in enumerate(events):
        if e["type"] == "conversion" and e.get("experiment", key) == key:
            bought[person(e), e["goal"]].append({"id": number, "value": 0, "final": 0} | e)

    def values(e, goal, start, window):
        own = bought[person(e), goal]
        own = [c for c in own if 0 <= c["time"] - e["time"] <= window and c["final"] <= start]
        earliest_last = sorted(own, key=lambda c: (c["time"], c["value"]), reverse=True)
        return list({c["id"]: c["value"] for c in earliest_last}.values())

    seen = [e for e in events if e["type"] == "exposure" and e["experiment"] == key]
    for e in sorted(seen, key=lambda e: (e["time"], arms.index(e["arm"]), cell and cell(e))):
        start, window = terms(e["time"])
        if e["time"] >= max(e.get("final", 0), again_at.get(person(e), 0)):
            again_at[person(e)] = start + remember
            gained, lost = (values(e, each, start, window) for each in (goal, subtract))
            reward = min(cap, max(0, sum(gained) - sum(lost))) if gained else None
            batches[start][(cell(e), e["arm"]) if cell else e["arm"]].append(reward)
    return batches


def untidy_stream(size, experiments, arms, goal, hours, window, seed=0):
    """Repeated exposures, units in two arms, and conversions before, inside and after the window.

    It is in time order, give or take ten minutes.
    """
    rng, events = random.Random(seed), []
    while len(events) < size:
        unit, time = f"u{len(events)}", T0 + rng.randrange(hours * HOUR)
        for key in rng.sample(experiments, rng.randint(1, min(2, len(experiments)))):
            arm = rng.choice(arms)
            events.append(exposure(key, arm, unit, time))
            while rng.random() < 0.3:
                other = rng.choice(arms) if rng.random() < 0.2 else arm
                events.append(exposure(key, other, unit, time + rng.choice([0, rng.randrange(2 * HOUR)])))
        while rng.random() < 0.15 + 0.03 * arms.index(arm):
            delay = rng.choice([-1, 0, window, window + 1, rng.randrange(-window, 2 * window)])
            events.append(conversion(goal, unit, time + delay))
    return sorted(events[:size], key=lambda e: e["time"] + rng.randrange(10 * MINUTE))
