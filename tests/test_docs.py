"""The manual's code runs, and its links lead somewhere."""

import doctest
import inspect
import re
import warnings
from pathlib import Path

import pytest
import torch

import torchsparse3d as ts3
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
        elif block[1] == "pycon":
            example = doctest.DocTestParser().get_doctest(block[2], names, page.name, None, 0)
            assert doctest.DocTestRunner().run(example).failed == 0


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


def takes_arguments(value):
    if inspect.isclass(value) and value.__init__ is torch.nn.Module.__init__:
        return False  # its signature is (*args, **kwargs), but it refuses any
    return callable(value) and bool(inspect.signature(value).parameters)


def test_every_public_name_describes_its_arguments():
    lacking = [
        f"{prefix}.{name}"
        for _, prefix, namespace in api_reference.SECTIONS
        for name in namespace.__all__
        if takes_arguments(value := getattr(namespace, name))
        and not re.search(r"^ *(Args|Attributes):\n +\S", value.__doc__ or "", re.MULTILINE)
    ]
    assert lacking == []


def test_the_lightning_guide_trains_a_task_that_loads(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)
    points = torch.rand(3000, 3) * torch.tensor([20, 20, 3])
    ts3.data.write_points("tiles/a.ply", points, {"label": (points[:, 2] > 1).int()})
    code = FENCED.search((ROOT / "docs/lightning.md").read_text(encoding="utf-8"))[2]
    names = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        exec(code.replace("max_steps=800", "max_steps=2, accelerator='cpu'"), names)
    loaded = ts3.tasks.load("segmenter.pt")
    assert loaded.predict(points).equal(names["task"].predict(points))
    untrained = ts3.tasks.Segmenter.from_data("tiles", preset="small", device="cpu")
    assert not any(map(torch.equal, loaded.parameters(), untrained.parameters()))
