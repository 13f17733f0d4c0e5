"""What a workbook's number formats say of its cells. The library that reads the cells drops them."""

import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import IO
from xml.etree.ElementTree import Element, ParseError, fromstring, iterparse
from zipfile import BadZipFile, ZipFile

# A bare % would show 0.04 as 4%. In quotes or after a backslash, it shows 4 as 4%.
_ADDED_PERCENT_SIGN = re.compile(r'" ?% ?"|\\%')


def shown_as_percentages(workbook: bytes) -> dict[str, Counter[float]]:
    """By sheet, how many cells hold each number that gets a percent sign from its format."""
    sheets: dict[str, Counter[float]] = {}
    # The formats are only a hint, so a workbook that is laid out otherwise is still read.
    with suppress(BadZipFile, KeyError, ParseError, ValueError), ZipFile(io.BytesIO(workbook)) as archive:
        styles = _percent_styles(fromstring(archive.read("xl/styles.xml")))
        for sheet, path in _sheet_paths(archive) if styles else ():
            sheets[sheet] = Counter(_numbers(archive.open(path), styles))
    return sheets


def _numbers(sheet: IO[bytes], styles: set[str]) -> Iterator[float]:
    for _, element in iterparse(sheet):
        if element.tag.endswith("}row"):
            cells = (cell for cell in element if cell.get("s") in styles and cell.get("t", "n") == "n")
            yield from (float(text) for cell in cells if (text := cell.findtext("{*}v")))
            element.clear()


def _percent_styles(styles: Element) -> set[str]:
    formats = {
        each.get("numFmtId")
        for each in styles.iterfind("{*}numFmts/*")
        if _ADDED_PERCENT_SIGN.search(each.get("formatCode", ""))
    }
    return {
        str(at) for at, each in enumerate(styles.iterfind("{*}cellXfs/*")) if each.get("numFmtId") in formats
    }


def _sheet_paths(archive: ZipFile) -> Iterator[tuple[str, str]]:
    links = fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.get("Id"): link.attrib["Target"] for link in links}
    for each in fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/*"):
        for name, link in each.items():
            if name.endswith("}id"):
                yield each.attrib["name"], "xl/" + targets[link].removeprefix("/xl/")
