"""The examples on every page run, and its links lead somewhere."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.manual.files import write_files
from tests.manual.pages import FENCE, NOTEBOOKS, PAGES, commands_of, python_of
from tests.manual.reader import SETTINGS, Setting
from tests.manual.stand_ins import REPLACEMENTS, ROOT, example_environment
from zoo.families.registry import FAMILIES

WITH_EXAMPLES = [page for page in PAGES if python_of(page.read_text()) or commands_of(page.read_text())]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("files"))
    return folder


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=name_of)
def test_examples_run(page, files, programs, tmp_path):
    setting = SETTINGS.get(page.stem, Setting())
    result = subprocess.run(
        [sys.executable, "-m", "tests.manual.reader", str(page)],
        cwd=shutil.copytree(files, tmp_path / "python"),
        env=example_environment(setting.devices, programs, offline=not setting.downloads),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_examples_are_found():
    page = "Text\n```python\na = 1\n```\n\n```sh\npip install . && .venv/bin/zoo demo\nzoo x 'y z'  # why\n```\n"
    page += "```python\nb = 2\n```\n```\n$ zoo verify demo\nok\n```\n"
    assert python_of(page) == "\n\na = 1" + "\n" * 8 + "b = 2\n"
    assert commands_of(page) == [["demo"], ["x", "y z"], ["verify", "demo"]]
    assert SETTINGS.keys() <= {page.stem for page in WITH_EXAMPLES}


def test_every_stand_in_is_needed():
    cells = (cell for path in NOTEBOOKS for cell in json.loads(path.read_text())["cells"])
    everything = "".join([*(path.read_text() for path in PAGES), *("".join(cell["source"]) for cell in cells)])
    assert [published for published in REPLACEMENTS if published not in everything] == []


def links_of(page):
    """The file and the anchor of each link into the repository."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCE.sub("", page.read_text())):
        file, _, anchor = target.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for file, anchor in links_of(page):
        assert file.exists() and (not anchor or anchor in anchors_of(file)), (file, anchor)


def test_every_page_notebook_and_family_is_listed():
    listed = {file for page in PAGES if page.name == "README.md" for file, _ in links_of(page)}
    assert {*PAGES, *NOTEBOOKS} - listed == {ROOT / "README.md"}
    rows = re.findall(r"^\| `(\w+)`", (ROOT / "docs/families.md").read_text(), re.MULTILINE)
    assert {family.model_types[0] for family in FAMILIES.values()} - set(rows) == {"zoo"}  # That is `zoo.hybrid`'s.
