"""Every link of the manual, and every page or test that the code and the manual name, exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """Spelled as GitHub spells them."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, source):
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    """docs/config.md holds the links of the keys' descriptions."""
    links = re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_every_page_and_test_that_is_named_by_its_path_exists():
    files = [*PAGES, *ROOT.glob("olmo_train/**/*.py"), *ROOT.glob("scripts/**/*.py"), *ROOT.glob("configs/**/*.yaml")]
    path = re.compile(r"(?<![\w/])(docs/[\w-]+\.md(?:#[\w-]+)?|tests/[\w/]+\.py)")
    named = [(file.name, link) for file in files for link in path.findall(file.read_text(encoding="utf-8"))]
    assert named
    assert [(name, link) for name, link in named if not resolves(link, ROOT / "README.md")] == []
