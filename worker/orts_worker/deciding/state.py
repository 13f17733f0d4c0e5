"""What a decider stores beside its journals, and how the state of format 1 becomes that."""

import msgspec
from msgspec import Struct, field

from orts_worker.counting.parts import Parts, Stored, dump, under, within
from orts_worker.deciding.actions import Exclude
from orts_worker.deciding.journal import JournalState
from orts_worker.deciding.served import Timeline
from orts_worker.deciding.steering import Steering
from orts_worker.deciding.steps import Step, decode_page, span_of
from orts_worker.messages.outputs import Change
from orts_worker.messages.segments import SegmentShares

_FORMAT_1_PAGES_PER_CHAPTER = 16


class DeciderState(Struct):
    """Holds the last decision, and all that a decider knows other than its statistics."""

    steering: Steering = field(default_factory=Steering)
    # The arms that may get traffic, as the learner was last told.
    live: list[str] = []
    # Removed arms that are not yet purged, with the time of removal.
    retiring: dict[str, int] = {}
    # The goal's batches by outcome. An exclusion or a reset leaves these as they are.
    outcomes: dict[str, int] = {}
    history: list[Change] = []
    # Changes that have not yet been handed out for the history topic.
    unpublished: list[Change] = field(default_factory=list, name="untaken")
    last_start: int = 0
    # From this time on, batches start on multiples of their length.
    aligned_from: int = 0
    # Whether batches are counted upstream, and so may start at any time and come in any order.
    upstream: bool = False
    # Whether the last preview had open batches, and whether what it rested on has changed since.
    previewing: bool = False
    preview_is_stale: bool = False
    version: int = 0
    decided_at: int = 0
    shares: dict[str, float] = {}
    segments: list[SegmentShares] = []


class _Format1Mutes(Struct):
    muted: dict[str, int] = {}


class _Format1Journal(Struct):
    exclusions: list[Exclude]
    first_chapter: int
    settled_until: int
    page: list[Step]


def upgrade_format_1(experiment: Stored) -> dict[str, bytes]:
    """A decider's parts, from all the parts that format 1 stored for an experiment."""
    state = msgspec.msgpack.decode(experiment["state"], type=DeciderState)
    # Format 1 had no history topic.
    state.unpublished = state.history
    muted = msgspec.msgpack.decode(experiment["state"], type=_Format1Mutes).muted
    parts: Parts = {
        "state": msgspec.msgpack.encode(state),
        **under("timeline", Timeline.from_format_1(experiment["timeline"]).parts()),
        **under("goal", _upgrade_journal(within("journal", experiment), state, muted)),
    }
    return {name: dump(part) for name, part in parts.items()}


def _upgrade_journal(stored: Stored, decided: DeciderState, muted: dict[str, int]) -> Parts:
    old = msgspec.msgpack.decode(stored["state"], type=_Format1Journal)
    closed_until = decided.last_start + 1 if decided.outcomes else 0
    state = JournalState(
        exclusions=old.exclusions,
        mutes=[
            Exclude(closed_until, until + 1, arm) for arm, until in muted.items() if until >= closed_until
        ],
        first_page=old.first_chapter * _FORMAT_1_PAGES_PER_CHAPTER,
        frozen_until=old.settled_until,
        closed_until=closed_until,
        latest=closed_until - 1,
        page=old.page,
    )
    parts: Parts = {"model": stored["learner"]}
    number = old.first_chapter
    while chapter := within(str(number), stored):
        first = number * _FORMAT_1_PAGES_PER_CHAPTER
        parts[f"snapshot/{first}"] = chapter["opening"]
        for index in range(len(chapter) - 1):
            parts[f"page/{first + index}"] = chapter[str(index)]
            state.spans.append(span_of(decode_page(chapter[str(index)])))
        number += 1
    return parts | {"state": msgspec.msgpack.encode(state)}
