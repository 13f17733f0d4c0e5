"""Moving one experiment's counting from one shard to another, as named parts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from orts_worker.counting import runs
from orts_worker.counting.arrivals import unseen
from orts_worker.counting.counters import Counter
from orts_worker.counting.enrolment import Enrolment
from orts_worker.counting.identity import Identity, sample_of
from orts_worker.counting.join import Join
from orts_worker.counting.parts import Parts, under, within
from orts_worker.counting.rereading import adopt, meant_for
from orts_worker.counting.sameness import conversion_keys, with_local_ids
from orts_worker.counting.schedule import NEVER
from orts_worker.counting.table import NO_ROWS, Column, Table, distinct, is_among, narrowest
from orts_worker.counting.tallies import for_owner, metrics_in, net
from orts_worker.counting.watermark import Watermark
from orts_worker.messages.events import hash_ids
from orts_worker.messages.times import SECOND
from orts_worker.turns import give_way

_FOLDER = "counting"
# The kinds of rows, in the order in which an import takes them.
_KINDS = ["remembered", "links", "conversions", "exposures", "postponed", "tallies"]
# Storing or dropping a row is about this many times quicker than counting one.
_QUICKER = 8
# Stands for the topics of an export that names none, as those in format 1 do.
UNNAMED = "unnamed"


class Moved(Struct):
    """What goes with the rows. Conversions come in a folder for each goal, numbered as in `goals`."""

    enrolment: Enrolment
    # Without the units and the conversions that the rows hold, which an import counts again.
    counters: list[int]
    # The time of its latest event, which stands in for offsets in other topics.
    latest: int
    distrusted: list[int] = []


def export_counting(join: Join, key: str, watermark: Watermark, now: int = NEVER) -> Parts:
    """An experiment's rows, with the shared conversions and links that it may still need. It ages some."""
    enrolment, units = join.enrolments[key], join.units
    number, identity = enrolment.number, units.identity_of(enrolment.origin)
    # Under the links of its new shard, other units might seem to have counted in the final batches.
    units.age_all(number, join.terms, join.counters[Counter.FORGOTTEN_UNTIL])
    latest = join.counters.table[number, [Counter.LATEST_EXPOSURE, Counter.LATEST_REFUSED]].tolist()
    parts: Parts = {"tallies": join.tallies.export(number)}
    parts |= under("exposures", _numbered(units.exposures.scan(number)))
    parts |= under("remembered", _numbered(units.remembered.scan(number)))
    parts |= under("links", _numbered(identity.export()))
    for place, goal in enumerate(enrolment.goals()):
        own = [
            rows.with_sparse(counted=enrolment.counts(rows) & (place == 0)).without("generation", "copy")
            for rows in _conversions(join, enrolment, goal)
        ]
        latest += [int(rows["time"].max()) for rows in own if rows]
        parts |= under(f"conversions/{place}", _numbered(own))
    moved = Moved(
        replace(
            enrolment,
            coverage=enrolment.coverage.exported(watermark.read(), watermark.epochs(), watermark.front or 0),
        ),
        _counters_without_rows(join, enrolment),
        # One event from a fast clock must not keep the next hour's out of the counters.
        min(max(latest), now),
        identity.distrusted.tolist(),
    )
    return under(_FOLDER, {"state": msgspec.msgpack.encode(moved)} | parts)


def holds_rows(name: str) -> bool:
    """Whether a part of an export is one of those that `continue_import` takes."""
    return name.startswith(f"{_FOLDER}/") and name != f"{_FOLDER}/state"


def _origin_by_links(layers: Mapping[str, Identity], sample: Column) -> str:
    """Stand in for the topics' ids of an export that names none.

    One that has a link in common with an earlier one, to the second, is from its site and shares its layer.
    """
    known = (origin for origin in sorted(layers) if is_among(sample, layers[origin].sample).any())
    return next(known, f"{UNNAMED}-{xxh3_64_hexdigest(sample.tobytes())}")


def begin_import(
    join: Join,
    key: str,
    state: bytes,
    rows: Mapping[str, Table],
    same_topics: Sequence[str],
    other_ids: Sequence[str],
    seen: Watermark,
) -> None:
    """Enrol an exported experiment, with none of its `rows` yet, in place of any with the key.

    The export's offsets hold in `same_topics`, unless a truncation that this shard has `seen` reused them.
    `other_ids` are those of its other topics.
    """
    moved, replaced = msgspec.msgpack.decode(state, type=Moved), join.enrolments.get(key)
    enrolment, exported_as = moved.enrolment, moved.enrolment.generation
    coverage, read = enrolment.coverage, seen.read()
    coverage.resume(same_topics, read, moved.latest)
    for name, topic in seen.topics.items():
        for partition, source in enumerate(topic.sources):
            coverage.disinherit(coverage.replaced(name, partition, source.epochs))
    sample = NO_ROWS["unit"]
    if other_ids == [UNNAMED]:
        sample = sample_of(within(f"{_FOLDER}/links", rows).values())
        # One that has moved before holds the links of two sites.
        other_ids = [_origin_by_links({} if enrolment.origin else join.units.imported, sample)]
    enrolment.came_from(other_ids)
    join.enrol(key, enrolment)
    if len(sample) and other_ids == [enrolment.origin]:
        layer = join.units.identity_of(enrolment.origin)
        if not len(layer.sample):
            layer.sample = sample
    join.catching_up.add(key)
    enrolment.importing_from, enrolment.shares_from = enrolment.generation, NEVER
    caught_up = same_topics and coverage.is_caught_up(same_topics, read, NEVER)
    if replaced and replaced.generation == exported_as and caught_up:
        # Over itself it goes on with the conversions that it had, and needs no copies of them.
        enrolment.generation, enrolment.shares_from = replaced.generation, replaced.shares_from
    if moved.distrusted:
        join.distrust_imported(enrolment.origin, np.array(moved.distrusted, np.uint64))
    join.counters.table[enrolment.number] = moved.counters
    join.counters[Counter.CONVERSIONS][enrolment.number] += _counted_conversions(join, enrolment)[0]


def continue_import(join: Join, key: str, waiting: dict[str, Table]) -> None:
    """Take a step's worth of parts out of `waiting`, and count them. No row may age until all are in.

    They are counted as if they were new, since this shard may know conversions and links that the other did
    not. The experiment that they replace gives up its memory first.
    """
    enrolment, room = join.enrolments[key], runs.LARGEST_RUN / 2
    waiting |= {f"{_FOLDER}/postponed/{name}": rows for name, rows in join.take_postponed(enrolment).items()}
    while room > 0 and (dropped := _drop_removed(join)):
        room -= dropped / _QUICKER
    # The export's closed batches have these rows already.
    amended, enrolment.amended = enrolment.amended, {}
    changes = NO_ROWS
    for name in sorted(waiting, key=lambda name: (_KINDS.index(name.split("/")[1]), name)):
        if room <= 0:
            break
        rows, (_, kind, *place) = waiting.pop(name), name.split("/")
        room -= len(rows) / (_QUICKER if kind == "remembered" else 1)
        match kind:
            case "remembered":
                _add_remembered(join, enrolment, rows)
            case "links":
                join.link_imported(enrolment.origin, rows)
            case "conversions":
                _add_conversions(join, key, enrolment.goals()[int(place[0])], rows)
            case "exposures" | "postponed":
                if kind == "exposures" and enrolment.coverage.foreign:
                    rows = rows.replace(foreign=np.ones(len(rows), np.bool_))
                join.absorb(owned_by(enrolment.number, rows), NO_ROWS, NO_ROWS)
            case _:
                changes = net([join.tallies.export(enrolment.number), for_owner(rows, enrolment.number, -1)])
        room -= compact(join) / _QUICKER
    enrolment.amended = amended
    if not waiting:
        enrolment.importing_from = NEVER
        join.terms_changed(enrolment)
    for _, metric, start in metrics_in(changes):
        enrolment.note_change(metric, start)


def compact(join: Join) -> int:
    """Split all the crowded runs, and return how many rows that moved."""
    give_way()
    return sum(iter(lambda: join.units.compact() or join.tallies.compact(), 0))


def owned_by(owner: int, rows: Table) -> Table:
    return rows.with_sparse(owner=narrowest([owner]).repeat(len(rows)))


def _counters_without_rows(join: Join, enrolment: Enrolment) -> list[int]:
    whole, (conversions, buyers) = join.counters.table.copy(), _counted_conversions(join, enrolment)
    units = distinct(np.concatenate([join.exposed(enrolment), buyers]))
    join.contributions(units, -1, join.scope_of(enrolment))
    less, join.counters.table = join.counters.table[enrolment.number].tolist(), whole
    less[Counter.CONVERSIONS] -= conversions
    return list(less)


def _conversions(join: Join, enrolment: Enrolment, goal: str) -> Iterator[Table]:
    """Those of a goal that can still change the experiment's batches."""
    units, identity = join.units, join.units.identity_of(enrolment.origin)
    for rows in units.conversions.scan(join.goals[goal], since=enrolment.schedule.horizon):
        rows = identity.keyed(meant_for(join, enrolment, rows))
        if "foreign" in rows:
            held = units.conversions_of(distinct(rows["unit"]), identity)
            rows = with_local_ids(rows, meant_for(join, enrolment, held))
        yield rows


def _counted_conversions(join: Join, enrolment: Enrolment) -> tuple[int, Column]:
    """How many such conversions are in the experiment's totals, and their units."""
    keys, units = [NO_ROWS["unit"]], [NO_ROWS["unit"]]
    for held in _conversions(join, enrolment, enrolment.goals()[0]):
        rows = held.where(enrolment.counts(held))
        keys.append(conversion_keys(rows))
        units.append(rows["unit"])
    return len(distinct(np.concatenate(keys))), np.concatenate(units)


def _numbered(tables: Iterable[Table]) -> Parts:
    return {str(number): rows.without("owner") for number, rows in enumerate(filter(None, tables))}


def _drop_removed(join: Join) -> int:
    """Rewrite one run without the rows of removed experiments, and return its size, or 0."""
    floors = np.where(join.terms.live, 0, NEVER)
    return join.units.exposures.expire(floors, 0) or join.units.remembered.expire(floors // SECOND, 0)


def _add_remembered(join: Join, enrolment: Enrolment, rows: Table) -> None:
    """Exposures that have come since the import began may turn out to be repeats, and conversions late."""
    identity = join.units.identity_of(enrolment.origin)
    rows = identity.keyed(rows)
    ids = identity.graph(distinct(rows["unit"])).ids
    since, bought = join.units.exposures.lookup(ids), join.units.conversions_of(ids, identity)
    units = [since["unit"][since["owner"] == enrolment.number], bought["unit"][enrolment.counts(bought)]]
    with join.recounting(enrolment, distinct(np.concatenate(units))):
        join.units.remembered.add(owned_by(enrolment.number, rows))


def _add_conversions(join: Join, key: str, goal: str, rows: Table) -> None:
    counted, rows = rows["counted"] != 0, owned_by(join.goals[goal], rows.without("counted"))
    enrolment = join.enrolments[key]
    foreign = (rows["foreign"] != 0) | enrolment.coverage.foreign
    rows = rows.with_sparse(foreign=narrowest(foreign * enrolment.importing_from))
    adopt(join, enrolment, rows.where(counted))
    rows = rows.where(~counted)
    rows = unseen(
        rows, join.units.conversions_of(distinct(rows["unit"]), join.units.identity_of(enrolment.origin))
    )
    # They are meant for this experiment alone, or others here would count a stranger's events.
    join.absorb(NO_ROWS, rows.replace(target=hash_ids([key]).repeat(len(rows))), NO_ROWS)
