"""The manual's examples, for the tests that follow them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}

# These lines build, install, test or benchmark Kiln itself, or name the reader's own server.
NOT_RUN = re.compile(
    r"^(tools/|cmake |ctest |pip |python tools/|.*bin/\w+_test\b|export KILN_REMOTE).*\n", re.M
)


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)
    found = [(kind, NOT_RUN.sub("", text) if kind == "sh" else text) for kind, text in found]
    return [(kind, text) for kind, text in found if kind in languages and text]
