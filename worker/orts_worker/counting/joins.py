"""A shard's joins: one for the experiments that began on its topics, and one for each origin of the others.

Ids from other topics may mean other people here, so their links must hold for no other experiment. Every
join gets every new event.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from xxhash import xxh3_64_hexdigest

from orts_worker.counting.enrolment import Enrolment, Origin
from orts_worker.counting.join import Join
from orts_worker.counting.parts import Parts, Stored

HOME = "join"


class Joins:
    """Finds each experiment's join. Iterating gives those that have experiments, always in one order."""

    def __init__(self, folders: Mapping[str, Stored], enrolments: Mapping[str, Enrolment]) -> None:
        members = defaultdict[Origin, dict[str, Enrolment]](dict, {(): {}})
        for key, enrolment in enrolments.items():
            members[enrolment.origin][key] = enrolment
        self.by_origin = {each: Join(folders.get(_folder(each), {}), own) for each, own in members.items()}

    def __iter__(self) -> Iterator[Join]:
        return iter([join for _, join in sorted(self.by_origin.items()) if join.enrolments])

    def of(self, key: str) -> Join:
        """The join that counts an experiment, or the home one if none does."""
        return next((join for join in self.by_origin.values() if key in join.enrolments), self.by_origin[()])

    def move(self, key: str, origin: Origin) -> Join:
        """Take an experiment out of any other origin's join, and return the one in which to enrol it."""
        if origin not in self.by_origin:
            self.by_origin[origin] = Join({}, {})
        if (old := self.of(key)) is not self.by_origin[origin]:
            old.remove(key)
        return self.by_origin[origin]

    def catching_up(self) -> list[tuple[str, Join]]:
        return [(key, join) for join in self for key in sorted(join.catching_up)]

    def take_changes(self) -> dict[str, Parts]:
        """Each join's folder. That of an origin with no experiments left is empty, once."""
        ended = [origin for origin, join in self.by_origin.items() if origin and not join.enrolments]
        for origin in ended:
            del self.by_origin[origin]
        folders = {_folder(origin): join.parts() for origin, join in self.by_origin.items()}
        return folders | {_folder(origin): {} for origin in ended}


def _folder(origin: Origin) -> str:
    return f"{HOME}:{xxh3_64_hexdigest(' '.join(origin).encode())}" if origin else HOME
