"""The manual's links lead somewhere, and it explains every code that a job can have."""

import re
from pathlib import Path
from typing import get_args

import pytest

from gpud.core.scheduler.explain import ReasonCode
from gpud.core.state.model import Cause

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_links_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_reason_to_wait_and_every_cause_of_an_end_is_explained():
    waiting, _, ended = (ROOT / "docs/why.md").read_text().partition("## It has ended")
    assert [code for code in get_args(ReasonCode) if f"`{code}`" not in waiting] == []
    assert [code for code in get_args(Cause) if f"`{code}`" not in ended] == []
