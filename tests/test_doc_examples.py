"""The manual's examples run, its links lead somewhere, and its reference tables miss no field."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec
import pytest
from markdown_it import MarkdownIt

from orts_worker.messages.definitions import Definition, Rules
from orts_worker.messages.experiments_file import load_experiments
from orts_worker.messages.outputs import Allocation, ClosedBatch, Rejected
from tests.client.topic import Topic

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("schemas/*.md")])


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def fences(page, language):
    return [token for token in tokens(page) if token.type == "fence" and token.info.strip() == language]


def experiment_files(page):
    return [fence.content for fence in fences(page, "yaml") if re.search("(?m)^experiments:", fence.content)]


def anchors(page):
    parsed = tokens(page)
    titles = [parsed[index + 1].content for index, token in enumerate(parsed) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def each_page(having=lambda page: True):
    pages = list(filter(having, PAGES))
    return pytest.mark.parametrize("page", pages, ids=[str(page.relative_to(ROOT)) for page in pages])


@each_page(having=lambda page: fences(page, "python"))
def test_python_examples_run(page, tmp_path, request):
    program = ""
    for fence in fences(page, "python"):
        # Padded, so that a traceback gives the page's own line numbers.
        program += "\n" * (fence.map[0] + 1 - program.count("\n")) + fence.content
    settings = {name: value for name, value in os.environ.items() if not name.startswith("ORTS_")}
    if re.search(r"Subscriber\(|ORTS_KAFKA_BROKERS", program):
        servers = request.getfixturevalue("servers")
        topic = Topic(servers.kafka)
        if servers.real:
            topic.create()
        topic.publish("checkout-button", 1, control=0.2, green=0.8)
        settings |= {"ORTS_KAFKA_BROKERS": servers.kafka, "ORTS_NAME": topic.prefix}
        settings["ORTS_REDIS_URL"] = servers.redis_url
    script = tmp_path / f"{page.stem}_examples.py"
    script.write_text(program, encoding="utf-8")
    subprocess.run([sys.executable, script], cwd=tmp_path, env=settings, check=True, timeout=120)


def test_the_readme_lists_every_page():
    linked = set(re.findall(r"\(docs/(\w+\.md)\)", (ROOT / "README.md").read_text(encoding="utf-8")))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}


@each_page(having=experiment_files)
def test_experiments_examples_load(page, tmp_path):
    path = tmp_path / "experiments.yaml"
    for content in experiment_files(page):
        path.write_text(content, encoding="utf-8")
        load_experiments(path)


@each_page()
def test_relative_links_resolve(page):
    inline = [child for token in tokens(page) for child in token.children or []]
    links = [urlsplit(link) for token in inline if (link := token.attrGet("href") or token.attrGet("src"))]
    broken = []
    for link in (link for link in links if not link.scheme):
        target = page.parent / unquote(link.path) if link.path else page
        to_heading = link.fragment and target.suffix == ".md"
        if not target.exists() or (to_heading and unquote(link.fragment) not in anchors(target)):
            broken.append(link.geturl())
    assert not broken


@pytest.mark.parametrize(
    ("names", "types"),
    [
        (["experiments"], [Definition]),
        (["results", "guardrails", "segments", "counting", "events"], [Allocation, ClosedBatch]),
        (["events"], [Rejected]),
    ],
)
def test_the_reference_names_every_field(names, types):
    text = "".join((ROOT / f"docs/{name}.md").read_text(encoding="utf-8") for name in names)
    named = set(re.findall(r"`(\w+)`", text))
    _, structs = msgspec.json.schema_components(types)
    assert {field for struct in structs.values() for field in struct["properties"]} <= named


def test_the_documented_defaults_are_the_real_ones(tmp_path):
    text = (ROOT / "docs/experiments.md").read_text(encoding="utf-8")
    defaults = re.findall(r"(?m)^\| `(\w+)` \| `([^`]+)` \|", text)
    rules = ", ".join(f"{key}: {value}" for key, value in defaults if key in Rules.__struct_fields__)
    rest = ", ".join(f"{key}: {value}" for key, value in defaults if key not in Rules.__struct_fields__)
    path = tmp_path / "experiments.yaml"
    path.write_text(f"experiments: {{e: {{arms: [a, b], goal: g, {rest}, rules: {{{rules}}}}}}}")
    plain = Definition(arms=("a", "b"), goal="g")
    documented = load_experiments(path)["e"]
    assert (documented.least_share, documented.remember_us) == (plain.least_share, plain.remember_us)
    assert msgspec.structs.replace(documented, floor=None, remember=None) == plain


def test_the_ways_through_the_code_name_real_functions():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    steps = re.findall(r"(?m)^\| `(\S+\.py)` \| (.+?) \|", page)
    assert steps
    for file, functions in steps:
        defined = re.findall(r"def (\w+)", (ROOT / "worker/orts_worker" / file).read_text(encoding="utf-8"))
        assert set(re.findall(r"\w+", functions)) <= set(defined), file
