"""The manual's Python samples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from forking import run_script

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def samples_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if samples_of(page)], ids=lambda page: page.name)
def test_a_pages_samples_run_in_order(page, tmp_path):
    script = tmp_path / "samples.py"
    script.write_text("\n".join(samples_of(page)), encoding="utf-8")
    code, errors = run_script(script, timeout=240)
    assert code == 0 and "portable backend" not in errors, errors


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_quoted_messages_are_in_the_source():
    files = [
        file for folder in ("ops", "optimizers", "scalers", "integrations") for file in (ROOT / folder).rglob("*.py")
    ]
    source = re.sub(r'"\s+f?"', "", "".join(file.read_text(encoding="utf-8") for file in files))
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    quoted = re.findall(r'^\| "(.*?)" \|', page.partition("## Messages from torch")[0], re.MULTILINE)
    assert len(quoted) > 5
    assert [message for message in quoted if message not in source] == []
