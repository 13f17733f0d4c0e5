"""`assign` against cumulative buckets on the same hash: CPU time, and how many units change arm.

python benchmarks/assign.py
"""

import time
from hashlib import sha256

from orts_worker.client import assign

UNITS = [f"u-{number}" for number in range(200_000)]
TIMED_UNITS = UNITS[:5_000]
EVEN = dict.fromkeys("abcde", 0.2)
CHANGES = {
    "five equal arms to 30/20/20/20/10": EVEN | {"a": 0.3, "e": 0.1},
    "the first of five is disabled": dict.fromkeys(EVEN, 0.25) | {"a": 0.0},
    "a sixth arm joins": dict.fromkeys("abcdef", 1 / 6),
}


def cumulative_buckets(experiment, unit, shares):
    """The usual way: one hash, and the arms laid along a line."""
    point = int.from_bytes(sha256(f"{experiment}\n{unit}".encode()).digest()[:4]) / 2**32
    for arm, share in shares.items():
        point -= share
        if point < 0:
            return arm
    return arm


def microseconds(method, arms):
    shares = {f"arm-{number}": 1 / arms for number in range(arms)}
    runs = []
    for _ in range(9):
        began = time.process_time()
        for unit in TIMED_UNITS:
            method("checkout-button", unit, shares)
        runs.append(time.process_time() - began)
    return sorted(runs)[len(runs) // 2] / len(TIMED_UNITS) * 1e6


def moved(method, after):
    return sum(method("e", unit, EVEN) != method("e", unit, after) for unit in UNITS) / len(UNITS)


def main():
    print("| arms | `assign`, µs | cumulative buckets, µs | ratio |\n|---|---|---|---|")
    for arms in 2, 3, 10, 50:
        ours, peer = microseconds(assign, arms), microseconds(cumulative_buckets, arms)
        print(f"| {arms} | {ours:.1f} | {peer:.1f} | {ours / peer:.1f} |")
    print("\n| change | must move | `assign` moves | cumulative buckets move |\n|---|---|---|---|")
    for name, after in CHANGES.items():
        least = sum(max(0, share - EVEN.get(arm, 0)) for arm, share in after.items())
        print(
            f"| {name} | {least:.1%} | {moved(assign, after):.1%} | {moved(cumulative_buckets, after):.1%} |"
        )


if __name__ == "__main__":
    main()
