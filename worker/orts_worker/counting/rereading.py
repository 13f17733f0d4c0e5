"""Counting records that an experiment may have had already: those of a backfill, and those after an import.

Every row goes to the join as usual, which counts no unit twice. Only the `events` totals are put right here.
"""

from dataclasses import replace

import numpy as np

from orts_worker.counting.arrivals import conversion_rows, exposure_rows, unseen
from orts_worker.counting.counters import KNOWN, RECEIVED, Counter
from orts_worker.counting.enrolment import Enrolment
from orts_worker.counting.join import Join
from orts_worker.counting.sameness import distinct_conversions
from orts_worker.counting.schedule import GOAL_NUMBER, NEVER
from orts_worker.counting.table import NO_ROWS, Column, Mask, Table, distinct, narrowest
from orts_worker.messages.events import Events


def add_backfill(join: Join, key: str, topic: str, events: Events) -> None:
    """Count one topic's events that were read again for an experiment."""
    enrolment, exposures, conversions = join.enrolments[key], events.exposures, events.conversions
    coverage, totals = enrolment.coverage, join.counters.table[enrolment.number]
    missed = coverage.is_missed(coverage.missed_exposures, topic, exposures)
    # One of a final batch is late only if it came after an export. Others were most likely counted in time.
    timely = exposures["time"] >= enrolment.schedule.final[GOAL_NUMBER]
    new = missed | (timely & coverage.is_undeclared(topic, events))
    join.add(replace(events, exposures=exposures[new]), shared=False)

    rows, received = _reread(join, events, timely & ~new)
    again, before = received[enrolment.number], totals[Counter.EXPOSURES]
    join.absorb(rows, NO_ROWS, NO_ROWS)
    # Those that brought a unit were new after all, and the join has added them.
    again[0] -= totals[Counter.EXPOSURES] - before
    # These records may hold more than ingest found in them, as after a wrong format or a new alias.
    known = np.minimum(again, totals[KNOWN])
    totals[RECEIVED] += again - known
    totals[KNOWN] -= known

    # A conversion that is still held is known by its row, so only older ones need their offsets.
    held = conversions["time"] >= enrolment.schedule.horizon
    _adopt_chosen(
        join, key, events, held | coverage.is_missed(coverage.missed_conversions, topic, conversions)
    )


def add_catching_up(join: Join, topic: str, events: Events) -> None:
    """Count one topic's events that ingest has read while some imported experiments are catching up."""
    exposures, conversions = events.exposures, events.conversions
    enrolments = {key: join.enrolments[key] for key in sorted(join.catching_up)}
    inherited = np.zeros(len(exposures), np.bool_)
    for key, enrolment in enrolments.items():
        coverage, labels = enrolment.coverage, [each == key for each, _ in events.exposure_labels]
        own = np.array(labels, np.bool_).take(exposures["label"])
        inherited |= own & (
            coverage.is_inherited(topic, exposures) | (exposures["time"] <= coverage.until(topic))
        )
        coverage.hear(topic, exposures[own], conversions[_of_goal(join, key, events)])
    join.add(replace(events, exposures=exposures[~inherited]))

    rows, _ = _reread(join, events, inherited)
    for enrolment in enrolments.values():
        # Until all of the import's rows are in, its own units look new. Those known only by time must wait.
        if enrolment.importing_from < NEVER:
            own = rows["owner"] == enrolment.number
            if (waits := own & (rows["time"] <= enrolment.coverage.until(topic))).any():
                join.postpone(enrolment, rows.where(waits))
            rows = rows.replace(reread=rows["reread"] & ~own).where(~waits)
    join.absorb(rows, NO_ROWS, NO_ROWS)
    for key, enrolment in enrolments.items():
        if enrolment.shares_from == NEVER:
            coverage = enrolment.coverage
            knowable = conversions["time"] >= min(enrolment.schedule.horizon, coverage.until(topic) + 1)
            _adopt_chosen(join, key, events, knowable & ~coverage.is_inherited(topic, conversions))


def adopt(join: Join, enrolment: Enrolment, conversions: Table) -> None:
    """Put conversions of an experiment's goal in its totals alone, as copies, unless they are there.

    A copy keeps the conversion's id, so the two give an arm one reward.
    """
    identity = join.units.identity_of(enrolment.origin)
    rows, target = identity.keyed(conversions), join.terms.target[enrolment.number]
    held = join.units.conversions_of(distinct(rows["unit"]), identity)
    held = meant_for(join, enrolment, held.where(enrolment.counts(held)))
    if rows := unseen(rows.without("target"), held.without("target")):
        added = distinct_conversions(Table.concatenate([held, rows])) - distinct_conversions(held)
        join.counters[Counter.CONVERSIONS][enrolment.number] += added
        join.noticed.add(enrolment.number)
        marks = {"target": target, "generation": narrowest([join.generation]), "copy": True}
        copies = rows.replace(**{name: np.repeat(mark, len(rows)) for name, mark in marks.items()})
        join.absorb(NO_ROWS, copies, NO_ROWS)


def meant_for(join: Join, enrolment: Enrolment, conversions: Table) -> Table:
    """Those that name this experiment or none, and can still change its batches."""
    target = conversions["target"]
    meant = (target == 0) | (target == join.terms.target[enrolment.number])
    return conversions.where(meant & (conversions["time"] >= enrolment.schedule.horizon))


def _reread(join: Join, events: Events, chosen: Mask) -> tuple[Table, Column]:
    """The rows of exposures that the totals may hold, and what they would add to each experiment's."""
    totals = join.counters.table[:, RECEIVED]
    before, events = totals.copy(), replace(events, exposures=events.exposures[chosen])
    rows = exposure_rows(events, join.enrolments, join.terms, join.counters)
    received, totals[:] = totals - before, before
    return rows.replace(reread=np.ones(len(rows), np.bool_)), received


def _adopt_chosen(join: Join, key: str, events: Events, chosen: Mask) -> None:
    enrolment, rows = join.enrolments[key], events.conversions
    chosen = chosen & _of_goal(join, key, events) & (rows["time"] > enrolment.coverage.uncounted_until)
    adopt(
        join, enrolment, conversion_rows(replace(events, conversions=rows[chosen]), join.goals, generation=0)
    )


def _of_goal(join: Join, key: str, events: Events) -> Mask:
    goal = join.enrolments[key].goals()[0]
    labels = np.array([label in ((goal, ""), (goal, key)) for label in events.conversion_labels], np.bool_)
    return labels.take(events.conversions["label"])
