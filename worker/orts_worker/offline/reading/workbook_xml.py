"""What the library that reads a workbook does not tell: its cells' number formats, and how far they lie."""

import io
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import IO
from xml.etree.ElementTree import Element, ParseError, fromstring, iterparse
from zipfile import BadZipFile, ZipFile

# Whether a workbook that is damaged or laid out otherwise can be read is left to the library.
_UNREADABLE = BadZipFile, EOFError, KeyError, OSError, ParseError, RuntimeError, ValueError, zlib.error
# A bare % would show 0.04 as 4%. In quotes or after a backslash, it shows 4 as 4%.
_ADDED_PERCENT_SIGN = re.compile(r'" ?% ?"|\\%')
_DIMENSION = re.compile(rb'dimension ref="(?:[A-Z]+\d+:)([A-Z]{1,3})(\d{1,7})"')
_FILLED_CELL = re.compile(rb'\br="([A-Z]{1,3})(\d{1,7})"[^>]*(?<!/)><(?!/)')
# The library takes about 50 bytes for each cell up to the last row and column, empty or not.
_MOST_EMPTY_CELLS, _EMPTY_FOR_EACH_FILLED = 20_000_000, 20


def stray_cells(workbook: bytes) -> Iterator[tuple[str, str, int]]:
    """Each sheet that is nearly all empty, yet too large to hold, with its last filled column and row."""
    with suppress(*_UNREADABLE), ZipFile(io.BytesIO(workbook)) as archive:
        for sheet, path in _sheet_paths(archive):
            # The declared size also covers cells that have only a format.
            declared = _DIMENSION.search(archive.open(path).read(4096))
            if declared and _column_number(declared[1]) * int(declared[2]) <= _MOST_EMPTY_CELLS:
                continue
            columns, row = Counter[bytes](), b"0"
            for cell in _FILLED_CELL.finditer(archive.read(path)):
                columns[cell[1]] += 1
                row = cell[2]
            column = max(columns, key=_column_number, default=b"A")
            most = max(_MOST_EMPTY_CELLS, _EMPTY_FOR_EACH_FILLED * columns.total())
            if _column_number(column) * int(row) > most:
                yield sheet, column.decode(), int(row)


def shown_as_percentages(workbook: bytes) -> dict[str, Counter[float]]:
    """By sheet, how many cells hold each number that gets a percent sign from its format."""
    sheets: dict[str, Counter[float]] = {}
    with suppress(*_UNREADABLE), ZipFile(io.BytesIO(workbook)) as archive:
        styles = _percent_styles(fromstring(archive.read("xl/styles.xml")))
        for sheet, path in _sheet_paths(archive) if styles else ():
            sheets[sheet] = Counter(_numbers(archive.open(path), styles))
    return sheets


def _column_number(letters: bytes) -> int:
    return reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters, 0)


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
