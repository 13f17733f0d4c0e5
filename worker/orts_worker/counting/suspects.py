"""Which ids join more than one person could have, as a shared account does, and so are to be distrusted."""

import numpy as np

from orts_worker.counting import identity
from orts_worker.counting.identity import Graph, each_link_once
from orts_worker.counting.table import Column, Table, fingerprint, first_of_each

# No person has more ids than this, or more that each join several others.
MOST_IDS = 10_000
_MOST_JUNCTIONS = 100
# Nor has one over `MOST_EXPOSED_IDS` exposed in an experiment, if more than this many were in other arms.
_MOST_IN_OTHER_ARMS = 10


def implausible(graph: Graph, exposures: Table) -> Column:
    """The most linked ids of each person that cannot be one. `exposures` have their unit's `place`."""
    links, person = graph.links, graph.after
    if len(links) <= identity.MOST_EXPOSED_IDS:
        return graph.ids[:0]
    size, degree = np.bincount(person), np.bincount(links["place"], minlength=len(person))
    if max(size.max(), degree.max()) <= identity.MOST_EXPOSED_IDS:
        return graph.ids[:0]
    neighbours = each_link_once(links.without("kind"))
    degree = np.bincount(neighbours["place"], minlength=len(person))
    most = np.zeros(len(size), np.int64)
    np.maximum.at(most, person, degree)
    junctions = np.bincount(person[degree > 1], minlength=len(size))
    suspect = (np.maximum(size, most) > MOST_IDS) | (junctions > _MOST_JUNCTIONS)
    if exposures:
        crowded = np.maximum(size, most) > identity.MOST_EXPOSED_IDS
        rows = exposures.replace(person=person.take(exposures["place"]))
        suspect[_in_many_arms(rows.where(crowded.take(rows["person"])))] = True
    ids: Column = graph.ids[suspect.take(person) & (degree > 1) & (2 * degree >= most.take(person))]
    return ids


def _in_many_arms(exposures: Table) -> Column:
    """The people with too many exposed ids in one experiment, unless nearly all of those saw one arm."""
    if not exposures:
        return np.empty(0, np.intp)
    visitor = np.where(exposures["device"], exposures["device"], exposures["unit"])
    group = fingerprint(exposures["person"], exposures["owner"])
    order = np.lexsort((exposures["time"], visitor, group))
    first = order[first_of_each(group[order], visitor[order])]
    first = first[np.lexsort((exposures["arm"][first], group[first]))]
    (arms,) = first_of_each(group[first], exposures["arm"][first]).nonzero()
    (groups,) = first_of_each(group[first[arms]]).nonzero()
    ids = np.diff(arms, append=len(first))
    total, commonest = np.add.reduceat(ids, groups), np.maximum.reduceat(ids, groups)
    many = (total > identity.MOST_EXPOSED_IDS) & (total - commonest > _MOST_IN_OTHER_ARMS)
    people: Column = exposures["person"][first[arms[groups[many]]]]
    return people
