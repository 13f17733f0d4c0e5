"""What a file's rows are: counts, outcomes, a log of actions, or only exposures or conversions."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.phrases import listed
from orts_worker.offline.findings import Findings
from orts_worker.offline.reading.chunks import Names
from orts_worker.offline.reading.headers import plain
from orts_worker.offline.reading.sheet import Sheet
from orts_worker.offline.reading.tables import stem_of

Shape = Literal["counts", "outcomes", "log", "exposures", "conversions"]
Kind = Literal["exposure", "conversion", "link", "unknown"]

# Of those that a log holds, the first is its exposure. Any other action may be a goal.
_EXPOSURE_WORDS = (
    *("exposure", "exposed", "experimentviewed", "experimentexposure", "featureflagcalled", "assignment"),
    *("assigned", "decision", "impression", "view", "viewed", "shown", "show", "pageview", "visit"),
)
_CONVERSIONS_FILE = re.compile(r"(?i)conver|purchase|order|click|goal|sale|sign.?up|transaction")


def exposure_word(sheet: Sheet, chosen: str | None) -> str | None:
    actions = {action_of(names) for names in sheet.names}
    return next((word for word in ([plain(chosen)] if chosen else _EXPOSURE_WORDS) if word in actions), None)


def action_of(names: Names) -> str:
    return plain(names.type or names.goal)


def kinds_in_log(sheet: Sheet, exposure: str | None) -> list[Kind]:
    """The kind of each label. A log that calls some rows conversions has no others."""
    known: dict[str | None, Kind] = {"conversion": "conversion", exposure: "exposure"}
    if sheet.has("other"):
        known["link"] = "link"
    strict = sheet.has("other") or any(plain(names.type) == "conversion" for names in sheet.names)
    actions = map(action_of, sheet.names)
    return [known.get(action, "unknown" if strict or not action else "conversion") for action in actions]


def goal_of(names: Names) -> str:
    return names.goal or ("" if plain(names.type) == "conversion" else names.type)


def decide_shapes(sheets: Sequence[Sheet], exposure: str | None, findings: Findings) -> list[Shape]:
    """A file's shape depends on its neighbours. Those that hold one arm each are given its name here."""
    if not any(sheet.has("arm") for sheet in sheets):
        _name_arms_after_files(sheets, exposure, findings)
    shapes = [_own_shape(sheet, exposure) for sheet in sheets]
    # Exports often repeat the arm beside each conversion.
    doubtful = [
        at for at, shape in enumerate(shapes) if shape == "exposures" and _hints_at_conversions(sheets[at])
    ]
    if len(doubtful) < sum(shape != "conversions" for shape in shapes):
        for at in doubtful:
            shapes[at] = "conversions"
    if "conversions" not in shapes and "log" not in shapes:
        shapes = [
            "outcomes" if shape == "exposures" and sheet.has("value") else shape
            for sheet, shape in zip(sheets, shapes, strict=True)
        ]
    for sheet, shape in zip(sheets, shapes, strict=True):
        _check(sheet, shape, shapes)
        if shape in ("exposures", "conversions"):
            findings.note(f"{sheet.table.path.name}: took every row as one of the {shape}.")
    return shapes


def _own_shape(sheet: Sheet, exposure: str | None) -> Shape:
    if sheet.has("exposures"):
        return "counts"
    if not sheet.has("arm"):
        return "conversions"
    if sheet.has("conversions"):
        return "outcomes"
    typed = sheet.has("other") or any(action_of(names) == "conversion" for names in sheet.names)
    return "log" if typed or exposure_word(sheet, exposure) else "exposures"


def _hints_at_conversions(sheet: Sheet) -> bool:
    return any(map(_CONVERSIONS_FILE.search, [stem_of(sheet.table.path), *map(goal_of, sheet.names)]))


def _name_arms_after_files(sheets: Sequence[Sheet], exposure: str | None, findings: Findings) -> None:
    arms = [stem_of(sheet.table.path) for sheet in sheets]
    whole = all(
        sheet.has("conversions") or sheet.has("value") or exposure_word(sheet, exposure) for sheet in sheets
    )
    if len(sheets) < 2 or not whole:
        if all(sheet.has("unit") and not sheet.has("conversions") for sheet in sheets):
            return
        raise _missing(sheets[0], "arm", ", or give one file for each arm")
    if max(Counter(arms).values()) > 1:
        arms = [sheet.table.path.absolute().parent.name for sheet in sheets]
    if len(set(arms)) < 2:
        raise _missing(sheets[0], "arm", ", or name each file after its arm")
    findings.note(f"No file has an arm column, so each is one arm: {listed(arms)}.")
    for sheet, arm in zip(sheets, arms, strict=True):
        sheet.headers["arm"] = ""
        sheet.names = [names._replace(arm=arm) for names in sheet.names]


def _check(sheet: Sheet, shape: Shape, shapes: Sequence[Shape]) -> None:
    if shape == "counts":
        for role in ("arm", "conversions"):
            if not sheet.has(role):
                raise _missing(sheet, role)
    if shape == "exposures" and "conversions" not in shapes and "log" not in shapes:
        if actions := sorted({goal_of(names) for names in sheet.names} - {""}):
            raise InvalidInput(
                f"{sheet.table.path}: say which of {listed(actions)} is the exposure with --exposure ACTION"
            )
        raise _missing(sheet, "conversions", ", or give a file of conversions too")
    if "conversions" in shapes and shape != "counts" and not sheet.has("unit"):
        raise _missing(sheet, "unit", " to join conversions to exposures")


def _missing(sheet: Sheet, role: str, otherwise: str = "") -> InvalidInput:
    return InvalidInput(
        f"{sheet.table.path} has no column for the {role} among {listed(sheet.table.headers, 30)}; "
        f"name one with --column {role}=HEADER{otherwise}"
    )
