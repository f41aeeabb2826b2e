"""The manual's links and code blocks. scripts/run_manual.py runs its commands."""

import re

import pytest
from markdown_it import MarkdownIt
from places import ROOT

from mlbench.core.config import GROUPS, flatten
from mlbench.plan.grid import Grid
from mlbench.plan.request import Request
from mlbench.results import columns, schema

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTES = [
    *sorted(ROOT.glob("mlbench/*/README.md")),
    ROOT / "scripts/README.md",
    ROOT / "CHANGELOG.md",
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    inline = [child for token in tokens(page) for child in token.children or []]
    targets = [child.attrs.get("href") or child.attrs.get("src") for child in inline]
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    parsed = tokens(page)
    titles = [parsed[i + 1].content for i, t in enumerate(parsed) if t.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, *NOTES], ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    broken = []
    for link in links(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@each_page
def test_every_block_names_its_language_so_that_no_command_goes_unrun(page):
    unnamed = [token.content for token in tokens(page) if token.type == "fence" and not token.info]
    assert unnamed == []


def test_the_readme_links_to_every_page():
    linked = {(ROOT / link.partition("#")[0]).resolve() for link in links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page.resolve() not in linked] == []


def named_under(heading):
    """The names in the first column of the reference's table there."""
    after = (ROOT / "docs/reference.md").read_text().partition(f"# {heading}\n")[2]
    rows = re.findall(r"^\| (.*?) \|", after.partition("\n#")[0], re.MULTILINE)
    return {name for row in rows for name in re.findall(r"`([^`<]+)`(?:†|,|$)", row)}


def source():
    files = [*ROOT.glob("mlbench/**/*.py"), *ROOT.glob("conf/**/*.yaml")]
    return "".join(file.read_text() for file in files)


def test_the_reference_has_every_key_and_no_other():
    grid = Grid(Request(["workload=script", "workload.command=[x]"]))
    config = grid.composer.compose(grid.cells[0])[0]
    hidden = ("rules.", "precision.", "optimizer.", "workload._")
    keys = {key for key, _ in flatten(config) if not key.startswith(hidden)}
    assert named_under("Keys") == {*keys, *GROUPS, "experiment", "sweep", "env.vars", "config"}


def test_the_reference_has_every_column_and_no_other():
    named, words = named_under("Columns"), set(re.findall(r"\w+", source()))
    every = {name for name in columns.STANDARD | columns.PREDICTED if not name.endswith("_reason")}
    assert every - named == set()
    stems = {re.sub(r"_(ms|ratio)$", "", name) for name in named - every - words}
    assert stems - words - {"throughput"} == set()


def test_the_reference_has_every_field_and_warning():
    kinds = (schema.MeasuredRecord, schema.PredictedRecord)
    assert named_under("The record") == {name for one in kinds for name in one.__struct_fields__}
    assert named_under("Warnings") == set(re.findall(r'Advice\(\s*"(\w+)"', source()))
