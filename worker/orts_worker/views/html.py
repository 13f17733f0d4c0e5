"""Fills the templates of the page and the report. Jinja escapes every value, so users' names stay text."""

import base64
import hashlib
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple
from urllib.parse import quote

import jinja2
from markupsafe import Markup, escape
from msgspec.structs import asdict

from orts_worker.messages.definitions import Definition
from orts_worker.messages.outputs import Allocation
from orts_worker.messages.phrases import counted
from orts_worker.messages.times import from_datetime
from orts_worker.views import findings, formats, tables
from orts_worker.views.charts import REST_COLOUR, Charts, LiftAxis, colours_of
from orts_worker.views.findings import command
from orts_worker.views.overview import NEEDS, Listing, OverviewRow, in_order
from orts_worker.views.progress import why_these_shares
from orts_worker.views.subject import Subject
from orts_worker.views.verdict import method

# A quoted name, or one of our settings or commands between backticks.
_MARKED = re.compile(r"(“[^“”]*”|`[a-z][a-z0-9_ :.-]*`)")


class Drawing(NamedTuple):
    """The parts of an experiment's page that rest on its closed batches, which seldom change."""

    definition: Definition
    charts: Markup
    batches: Markup


def draw(subject: Subject) -> Drawing:
    parts = _environment().get_template("batches.html.jinja").make_module({"past": subject.past})
    macros = vars(parts)
    return Drawing(subject.past.definition, macros["charts"](Charts(subject)), macros["batches"]())


def report(subjects: Sequence[Subject], notes: Sequence[str] = ()) -> bytes:
    """One file that needs nothing else. `notes` say what was assumed about the input and left out."""
    shown = [(each, OverviewRow.of(each.allocation, live=each.past.live), draw(each)) for each in subjects]
    anchors = {each.allocation.experiment: f"experiment-{n}" for n, each in enumerate(subjects, 1)}
    rows = in_order(summary for _, summary, _ in shown)
    return _fill("report", shown=shown, rows=rows, anchors=anchors, notes=notes)


def list_page(listing: Listing, deployment: str, notice: str | None) -> bytes:
    return _fill("list", listing=listing, deployment=deployment, notice=notice, root="./")


def experiment_page(
    allocation: Allocation, drawing: Drawing | None, deployment: str, notice: str | None, root: str
) -> bytes:
    """Render an experiment's page. `root` is the list's address, relative to it."""
    summary = OverviewRow.of(allocation)
    return _fill("one", summary=summary, drawing=drawing, deployment=deployment, notice=notice, root=root)


def message_page(title: str, text: str, deployment: str, root: str) -> bytes:
    return _fill("message", title=title, text=text, deployment=deployment, notice=None, root=root)


def address_of(key: str) -> str:
    """An experiment's page, relative to the list."""
    # A browser would take these two for steps in the path.
    return f"e/?key={key}" if key in (".", "..") else f"e/{quote(key, safe='')}"


def _fill(template: str, **values: object) -> bytes:
    return _environment().get_template(f"{template}.html.jinja").render(values).encode()


def _prose(text: str) -> Markup:
    """Set settings as code, and keep a right-to-left name from turning the sentence around it."""
    pieces = []
    for place, piece in enumerate(_MARKED.split(text)):
        form = Markup("“<bdi>{}</bdi>”" if piece.startswith("“") else "<code>{}</code>")
        pieces.append(form.format(piece[1:-1]) if place % 2 else escape(piece))
    return Markup().join(pieces)


def _source(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text("utf-8")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_source),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = _source("page.js")
    environment.filters.update(counted=counted, grouped="{:,}".format, prose=_prose)
    environment.globals.update(
        formats=formats,
        findings=findings,
        tables=tables,
        address_of=address_of,
        asdict=asdict,
        colours_of=colours_of,
        command=command,
        from_datetime=from_datetime,
        method=method,
        why_these_shares=why_these_shares,
        LiftAxis=LiftAxis,
        NEEDS=NEEDS,
        REST_COLOUR=REST_COLOUR,
        style=Markup(_source("page.css")),
        script=Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return environment
