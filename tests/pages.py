"""The manual's pages, and the examples on them."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
PAGES = ["../README", "../CHANGELOG", *sorted(path.stem for path in DOCS.glob("*.md"))]


def text(page):
    return (DOCS / f"{page}.md").read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", text(page), re.DOTALL | re.MULTILINE)
