"""Merging a chunk's repeats of a link. Every event of a signed-in visitor brings one, for every shard."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
from msgspec.structs import replace

from orts_worker.counting.coverage import OFFSET_BITS
from orts_worker.counting.table import fingerprint, first_of_each, grouping_order
from orts_worker.engine.log.records import Load
from orts_worker.messages.events import LINK, as_bytes
from orts_worker.messages.times import DAY


def with_links_merged(shards: Iterable[list[Load]]) -> Iterator[list[Load]]:
    """Each shard's loads, with each topic's links in a load of their own."""
    # Shards nearly always have the same links.
    merged = cache(_merged)
    for loads in shards:
        links = defaultdict[str, list[bytes]](list)
        for load in loads:
            if load.links:
                links[load.topic].append(load.links)
        rest = [
            replace(load, links=b"") for load in loads if load.exposures or load.conversions or load.counts
        ]
        yield rest + [Load(topic, links=merged(*pieces)) for topic, pieces in links.items()]


def _merged(*pieces: bytes) -> bytes:
    """One row for each link, day and partition.

    It has the earliest time. It has the last offset, so that it is new to a shard if any of its rows is.
    """
    links = np.frombuffer(b"".join(pieces), LINK)
    row, time = links["row"], links["time"]
    key = fingerprint(links["unit"] + links["login"], links["other"], time // DAY, row >> OFFSET_BITS)
    order = grouping_order(key)
    (starts,) = first_of_each(key.take(order)).nonzero()
    merged = links.take(order.take(starts))
    merged["row"] = np.maximum.reduceat(row.take(order), starts)
    merged["time"] = np.minimum.reduceat(time.take(order), starts)
    return as_bytes(merged)
