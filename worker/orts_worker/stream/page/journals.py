"""One experiment's closed batches, read from its journals in the shard's checkpoint.

The journals hold each batch as last amended, and nothing from before a reset. Reading them touches no other
experiment, no open unit and no topic.
"""

import re
from collections.abc import Iterator
from functools import reduce
from operator import or_
from typing import Any, get_args
from urllib.parse import quote

import msgspec
from msgspec import Struct
from redis.asyncio import Redis

from orts_worker.bandit.tally import Tally
from orts_worker.counting.parts import Stored, within
from orts_worker.deciding.actions import Exclude
from orts_worker.deciding.batch import to_counts
from orts_worker.deciding.journal import FITTED
from orts_worker.deciding.steps import Learn, Step
from orts_worker.engine.experiment_state import State
from orts_worker.engine.head import folder_of
from orts_worker.engine.log.records import shard_of
from orts_worker.messages.errors import Failure
from orts_worker.messages.goals import GOAL
from orts_worker.messages.outputs import ClosedBatch
from orts_worker.messages.times import to_datetime
from orts_worker.stream.deployment.reader import DeploymentReader
from orts_worker.stream.deployment.store import Store
from orts_worker.views.subject import Past, Subject

# The states of an experiment and of its journals, and the journals' full pages. Not the models or snapshots.
_WANTED = re.compile(r"[^/]+/(?:state|decider/(goal|metric:[^/]+)/(?:state|page/(\d+)))")


# These read the start of the stored structs, and so pass over the cells of segments without building them.
class _BriefServed(Struct, array_like=True):
    mean: dict[str, float]


class _BriefBatch(Struct, array_like=True):
    start: int
    arms: dict[str, Tally]
    served: _BriefServed | None = None


class _BriefLearn(Struct, tag=Learn.__name__, array_like=True):
    batch: _BriefBatch
    outcome: str = ""


class _BriefJournal(Struct):
    page: msgspec.Raw
    exclusions: list[Exclude]
    mutes: list[Exclude]
    first_page: int
    spans: list[tuple[int, int] | None]


_AnyStep: Any = reduce(or_, [_BriefLearn if kind is Learn else kind for kind in get_args(Step)])
_decode_page = msgspec.msgpack.Decoder(list[_AnyStep]).decode


async def claimed_stores(redis: Redis, name: str) -> list[Store]:
    """Every shard's store, found without Kafka, which alone knows for sure how many there are."""
    shards = 0
    while await redis.exists(f"{name}:{{{shards}}}:state"):
        shards += 1
    return [Store(redis, name, shard) for shard in range(shards)]


async def read_journals(stores: list[Store], key: str, most_bytes: int | None = None) -> Stored | None:
    """The stored parts that `past_of` needs. Past `most_bytes`, the oldest pages are left out."""

    def choose(sizes: dict[str, int]) -> Iterator[str]:
        found = [match for name in sizes if (match := _WANTED.fullmatch(name))]
        yield from (match[0] for match in found if match[2] is None)
        pages = sorted((match for match in found if match[2]), key=lambda match: -int(match[2]))
        # Each journal gives up its oldest pages, so that they all reach back about as far.
        ages: dict[str, int] = {}
        for match in pages:
            ages.setdefault(match[1], int(match[2]))
        total = 0
        for match in sorted(pages, key=lambda match: ages[match[1]] - int(match[2])):
            total += sizes[match[0]]
            if most_bytes is not None and total > most_bytes:
                return
            yield match[0]

    folder = folder_of(key)
    stored = await stores[shard_of(key, len(stores))].read_folder(folder, choose) if stores else None
    return None if stored is None else within(folder, stored)


def version_of(stored: Stored) -> int:
    """The version of the allocation that goes with what `read_journals` gave."""
    return msgspec.msgpack.decode(stored["state"], type=State).published.version


async def whole_subject(reader: DeploymentReader, key: str) -> Subject:
    """Gather all that a report shows. Only batches older than the journal come from the audit topic."""
    definition = reader.declaration(key).definition
    if (allocation := (await reader.allocations([key])).get(key)) is None:
        raise Failure(f"no worker has taken up {key!r} yet; start one with `orts-worker run`")
    stored = await read_journals(reader.stores, key)
    past = Past(definition, [], whole=False) if stored is None else past_of(key, stored, with_metrics=False)
    if not past.whole:
        # The audit topic also has what came before a reset, or under an earlier experiment with this key.
        count = max(len(past.batches), allocation.batches.fitted + allocation.batches.skipped)
        audited = Past(definition, await reader.closed_batches(key)).batches
        older = [batch for batch in audited if not past.batches or batch.start < past.batches[0].start]
        past = Past(definition, [*older, *past.batches][-count:] if count else [], past.exclusions)
    return Subject(allocation, past)


def past_of(key: str, stored: Stored, *, with_metrics: bool) -> Past:
    definition = msgspec.msgpack.decode(stored["state"], type=State).declaration.definition
    batches: dict[int, ClosedBatch] = {}
    goal = _journal(GOAL, stored)
    for name in definition.measured if with_metrics else [GOAL]:
        valued = definition.measured[name].reward == "value"
        for step in _steps(_journal(name, stored)):
            start, served, fitted = step.batch.start, step.batch.served, step.outcome in ("", FITTED)
            arms = {arm: to_counts(tally, valued) for arm, tally in step.batch.arms.items()}
            if name == GOAL:
                batches[start] = ClosedBatch(
                    experiment=key,
                    start=to_datetime(start),
                    outcome="fitted" if fitted else "skipped",
                    reason=None if fitted else step.outcome,
                    arms=arms,
                    shares=served.mean if served else None,
                )
            elif start in batches:
                batches[start].metrics[name] = arms
    journal = msgspec.msgpack.decode(goal["state"], type=_BriefJournal)
    whole = journal.first_page == 0 and (not journal.spans or "page/0" in goal)
    return Past(definition, list(batches.values()), [*journal.exclusions, *journal.mutes], whole)


def _journal(metric: str, stored: Stored) -> Stored:
    return within("decider/goal" if metric == GOAL else f"decider/metric:{quote(metric, safe='')}", stored)


def _steps(journal: Stored) -> Iterator[_BriefLearn]:
    pages = [
        *within("page", journal).values(),
        msgspec.msgpack.decode(journal["state"], type=_BriefJournal).page,
    ]
    for page in pages:
        yield from (step for step in _decode_page(page) if isinstance(step, _BriefLearn))
