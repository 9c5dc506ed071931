"""Links between the Markdown files resolve, and so does every page of the manual that another file names."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LINK = re.compile(r"\]\((?![a-z]+:)([^)\s]+)\)")
MANUAL_PAGE = re.compile(r"(?<![\w-])docs/[\w/-]+\.md(?:#[\w-]+)?")


@pytest.fixture(scope="module")
def files():
    """Tracked files, and new ones that git does not ignore."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listing = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if listing.returncode:
        pytest.skip("this is not a git checkout")
    return [ROOT / name for name in listing.stdout.split("\0") if (ROOT / name).is_file()]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """The anchors that GitHub gives to the headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_and_anchor_resolves(files):
    links = [(page, link) for page in files if page.suffix == ".md" for link in LINK.findall(prose(page))]
    assert links
    assert [f"{page.relative_to(ROOT)}: {link}" for page, link in links if not resolves(link, page)] == []


def test_every_page_that_a_file_names_exists(files):
    names = [(file, name) for file in files for name in MANUAL_PAGE.findall(file.read_bytes().decode("latin-1"))]
    assert names
    assert [f"{file.relative_to(ROOT)}: {name}" for file, name in names if not resolves(name, ROOT / "README.md")] == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# SGLang's `flags`\n```sh\n# comment\n```\n")
    links = ["#sglangs-flags", "page.md#sglangs-flags", "page.md", "#comment", "page.md#flags", "other.md"]
    assert [resolves(link, page) for link in links] == [True, True, True, False, False, False]
