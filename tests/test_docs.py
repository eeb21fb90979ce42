"""Each page's `python` blocks run in order, as one program. A `py` block needs a server, and is left out."""

import re
import struct
import subprocess
import sys
import types
from pathlib import Path

import pytest

import restore
from formats.codecs import table

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]


def examples(page):
    return "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()))


def needs_a_framework(page):
    return bool(
        re.search(
            r"(?m)^(import|from) (savedmodel\.)?(torch|jax|transformers)\b|from_pretrained", examples(page)
        )
    )


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.heavy] * needs_a_framework(page))
        for page in PAGES
        if examples(page)
    ],
)
def test_the_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text(examples(page))
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text())) == {page.name for page in MANUAL}


def test_the_contributors_reader_is_a_format(tmp_path, monkeypatch):
    reader = types.ModuleType("vector")
    exec(re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "CONTRIBUTING.md").read_text())[0], vars(reader))
    monkeypatch.setitem(sys.modules, "vector", reader)
    row = table.Format("vector", lambda sample: sample.starts(rb"VEC1"), "vector")
    monkeypatch.setattr(table, "FORMATS", (row, *table.FORMATS))
    (tmp_path / "v").write_bytes(struct.pack("<4sI3f", b"VEC1", 3, 1, 2, 3))
    assert restore.load(tmp_path / "v", slices={"values": slice(1, 3)}).result()["values"].tolist() == [2, 3]
