"""The pages of the manual, and their code samples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def samples_of(page):
    """Each is preceded by blank lines, so that a traceback shows its place on the page."""
    text = PAGES[page].read_text()
    found = [
        "\n" * text.count("\n", 0, block.start(2)) + block[2] for block in FENCE.finditer(text) if block[1] == "python"
    ]
    assert len(found) == text.count("```python"), f"{page} has a sample that is indented or not closed"
    return found


def run_samples(page, names, changes=(), which=slice(None)):
    """In order, in one namespace, which is returned. `changes` are pairs of a sample's text and what runs instead."""
    samples = samples_of(page)[which]
    assert samples
    for code in samples:
        for old, new in changes:
            code = code.replace(old, new)
        exec(compile(code, PAGES[page], "exec"), names)
    return names
