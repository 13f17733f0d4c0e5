"""Counting records that an experiment may have had already: those of a backfill, and those after an import.

Every row goes to the join as usual, which counts no unit twice. Only the `events` totals are put right here.
"""

from dataclasses import replace

import numpy as np

from orts_worker.counting.arrivals import conversion_rows, exposure_rows
from orts_worker.counting.counters import KNOWN, RECEIVED, Counter, Counters
from orts_worker.counting.join import Join
from orts_worker.counting.schedule import GOAL_NUMBER, NEVER
from orts_worker.counting.table import Column, Mask
from orts_worker.messages.events import Events


def add_backfill(join: Join, key: str, topic: str, events: Events) -> None:
    """Count one topic's events that were read again for an experiment."""
    enrolment, exposures, conversions = join.enrolments[key], events.exposures, events.conversions
    coverage, totals = enrolment.coverage, join.counters.table[enrolment.number]
    before, missed = totals.copy(), coverage.is_missed(coverage.missed_exposures, topic, exposures)
    # One of a final batch is late only if it came after an export. Others were most likely counted in time.
    timely = exposures["time"] >= enrolment.schedule.final[GOAL_NUMBER]
    join.add(replace(events, exposures=exposures[timely | missed]), shared=False)

    again = _received(join, events, timely & ~missed & ~coverage.is_undeclared(topic, events))
    # These records may hold more than ingest found in them, as after a wrong format or a new alias.
    known = _but_for_new_units(np.minimum(again[enrolment.number], totals[KNOWN]), totals - before)
    totals[RECEIVED] -= known
    totals[KNOWN] -= known

    # A conversion that is still held is known by its row, so only older ones need their offsets.
    held = conversions["time"] >= max(enrolment.schedule.horizon, coverage.until(topic) + 1)
    _adopt(join, key, events, held | coverage.is_missed(coverage.missed_conversions, topic, conversions))


def add_catching_up(join: Join, topic: str, events: Events) -> None:
    """Count one topic's events that ingest has read while some imported experiments are catching up."""
    before = join.counters.table.copy()
    join.add(events)
    for key in sorted(join.catching_up):
        enrolment = join.enrolments[key]
        coverage, number = enrolment.coverage, enrolment.number
        labels = np.array([each == key for each, _ in events.exposure_labels], np.bool_)
        own, totals = labels.take(events.exposures["label"]), join.counters.table[number]
        known = _received(join, events, own & coverage.is_inherited(topic, events.exposures))[number]
        # Until all of the import's rows are in, its own units look new.
        if enrolment.importing_from == NEVER:
            known = _but_for_new_units(known, totals - before[number])
        totals[RECEIVED] -= known
        if enrolment.shares_from == NEVER:
            _adopt(join, key, events, ~coverage.is_inherited(topic, events.conversions))
        coverage.hear(topic, events.exposures[own], events.conversions[_of_goal(join, key, events)])


def _received(join: Join, events: Events, chosen: Mask) -> Column:
    """What the chosen exposures add to each experiment's totals."""
    counters = Counters(bytes(join.counters.table.nbytes))
    exposure_rows(replace(events, exposures=events.exposures[chosen]), join.enrolments, join.terms, counters)
    return counters.table[:, RECEIVED]


def _but_for_new_units(known: Column, added: Column) -> Column:
    """Lower the number of known exposures, since one that brought a unit is new whatever its offset."""
    return np.array([np.clip(added[Counter.EXPOSURES] - added[Counter.UNITS], 0, known[0]), *known[1:]])


def _adopt(join: Join, key: str, events: Events, chosen: Mask) -> None:
    own = replace(events, conversions=events.conversions[chosen & _of_goal(join, key, events)])
    join.adopt(join.enrolments[key], conversion_rows(own, join.goals, generation=0))


def _of_goal(join: Join, key: str, events: Events) -> Mask:
    goal = join.enrolments[key].goals()[0]
    labels = np.array([label in ((goal, ""), (goal, key)) for label in events.conversion_labels], np.bool_)
    return labels.take(events.conversions["label"])
