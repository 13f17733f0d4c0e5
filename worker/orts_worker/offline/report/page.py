"""Fills the template. Jinja escapes every value, so users' names stay text."""

from collections.abc import Sequence
from importlib.resources import files

import jinja2
from msgspec.structs import asdict

from orts_worker.messages.phrases import counted
from orts_worker.messages.times import from_datetime
from orts_worker.offline.report import words
from orts_worker.offline.report.charts import Charts, LiftAxis
from orts_worker.offline.report.subject import Subject, chance, signed


def render(subjects: Sequence[Subject], notes: Sequence[str] = ()) -> bytes:
    """`notes` say what was assumed about the input and what was left out."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (files(__package__) / name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(chance=chance, signed=signed, counted=counted, grouped="{:,}".format)
    environment.globals.update(
        words=words, Charts=Charts, LiftAxis=LiftAxis, from_datetime=from_datetime, asdict=asdict
    )
    return environment.get_template("page.html.jinja").render(subjects=subjects, notes=notes).encode()
