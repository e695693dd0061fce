"""The code in the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = sorted(
    path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
)
_BLOCK = re.compile(r"(<!-- not run: .+ -->\n+)?^```(\w+)\n((?s:.*?))^```", re.MULTILINE)


def read(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language="python", *, run=True):
    """A page's blocks of one language: those to run, or those under `<!-- not run: why -->`.

    Blank lines in front put each at its own line, so that a traceback points into the page.
    """
    text = read(page)
    return [
        "\n" * text.count("\n", 0, found.start(3)) + found[3]
        for found in _BLOCK.finditer(text)
        if found[2] == language and run == (not found[1])
    ]
