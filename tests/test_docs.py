"""The manual's code runs, and its links lead somewhere."""

import re

import pytest
from harness import REGROUP, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["library", "restartable", "state"])
def test_the_examples_of_a_page_run(jobs, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    script = jobs.script(*blocks, "mark(f'ran{RANK}')")
    job = jobs.start(*REGROUP, "--nproc-per-node=2", script, env={"PET_PRELOAD": None}).ends(0)
    assert blocks and job.has("ran0") and job.has("ran1")


def test_links():
    links = [(page, to) for page in PAGES for to in re.findall(r"\]\(([\w./-]+)", page.read_text())]
    assert len(links) > 10
    assert [(page.name, to) for page, to in links if not (page.parent / to).exists()] == []
