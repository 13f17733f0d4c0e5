"""Which column plays which role."""

import re
from collections.abc import Sequence

from orts_worker.messages.errors import InvalidInput

# The usual headers of each role, the likeliest first, as `plain` spells them.
_USUAL = {
    "experiment": "experiment experimentkey experimentname experimentid testname testid flagkey featureflag",
    "arm": "arm variant variation variantname variationname variantkey variationkey variantid variationid "
    "armname armid experimentgroup testgroup abgroup group groupname treatment condition bucket version "
    "itemid",
    "unit": "unit unitid userid visitorid distinctid anonymousid userpseudoid customerid clientid user "
    "visitor customer uid deviceid cookieid impressionid sessionid id",
    "time": "timestamp time eventtime eventtimestamp datetime ts exposedat assignedat convertedat "
    "purchasedat exposuretime conversiontime occurredat createdat",
    "date": "date eventdate day dt period week month batch hour",
    "type": "type action eventtype event",
    "goal": "goal eventname",
    "value": "revenue value amount ordervalue",
    "exposures": "exposures impressions visitors users views sessions visits pageviews trials participants "
    "samplesize sent n",
    "conversions": "conversions converted conversion isconverted convert events successes purchases orders "
    "signups clicks websiteclicks clicked click purchased purchase success outcome reward",
    "value_sum": "valuesum",
    "value_sum_squares": "valuesumsquares",
}
_RANKS = {name: (role, rank) for role, names in _USUAL.items() for rank, name in enumerate(names.split())}
ROLES = tuple(role for role in _USUAL if role != "date")


def plain(text: str) -> str:
    """`User ID`, `user_id` and `userId` are one word."""
    return re.sub(r"[\W_]", "", text.casefold())


def parse_columns(texts: Sequence[str]) -> tuple[tuple[str, str], ...]:
    columns = []
    for text in texts:
        role, equals, header = text.partition("=")
        if not equals or role.strip() not in ROLES:
            raise InvalidInput(f"--column takes NAME=HEADER, not {text!r}; the names are {', '.join(ROLES)}")
        columns.append((role.strip(), header.strip()))
    return tuple(columns)


def find_header(headers: Sequence[str], wanted: str) -> int | None:
    if wanted in headers:
        return headers.index(wanted)
    return next((at for at, header in enumerate(headers) if plain(header) == plain(wanted) != ""), None)


def candidates(headers: Sequence[str], named: Sequence[tuple[str, str]]) -> dict[str, list[int]]:
    """The positions that could play each role, the best first. A named header has no other role."""
    chosen = {
        role: [at] for role, header in named if header and (at := find_header(headers, header)) is not None
    }
    settled = {*chosen, *(role for role, header in named if not header)}
    if "time" in settled:
        settled.add("date")
    taken = {positions[0] for positions in chosen.values()}
    usual = sorted((found, at) for at, header in enumerate(headers) if (found := _recognise(header)))
    for (role, _), at in usual:
        if role not in settled and at not in taken:
            chosen.setdefault(role, []).append(at)
    return chosen


def _recognise(header: str) -> tuple[str, int] | None:
    bare = re.sub(r"\s*[(\[].{0,20}[)\]]$", "", header)
    uncounted = re.sub(r"(?i)^(# ?of|number of|no\. of|total|unique|num|n)[ _]|[ _]count$", "", bare)
    return _RANKS.get(plain(bare)) or _RANKS.get(plain(uncounted))
