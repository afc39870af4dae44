"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from build_tools import api_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

pytestmark = pytest.mark.no_sanitizer
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


@each_page
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    names = {"__name__": "__main__"}
    for block in FENCED.finditer(text):
        if block[1] == "python":
            lines_above = "\n" * text.count("\n", 0, block.start(2))  # for true line numbers
            exec(compile(lines_above + block[2], str(page), "exec"), names)


@each_page
def test_links_lead_to_files_and_headings_of_the_repository(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page.resolve()
        assert target.exists() and target.is_relative_to(ROOT.resolve()), link
        assert not anchor or anchor in anchors(target), link


def test_every_page_is_linked_from_the_readme():
    linked = {ROOT / link.partition("#")[0] for link in links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page not in linked] == []


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text(encoding="utf-8") == api_reference.render(), "run make docs"
