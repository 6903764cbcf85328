"""The manual's pages, and the commands in them."""

import re
import shlex
from typing import NamedTuple

from tests.support.commands import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    text: str

    @property
    def runs_anywhere(self):
        """A block that needs more, such as a cluster or a server, tells the reader so in its first line."""
        return self.language == "sh" and not self.text.startswith("# Needs ")

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines()
        if self.language == "console":
            lines = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
        elif self.language != "sh":
            return []
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def blocks(page):
    return [Block(*found) for found in _FENCED.findall(page.read_text())]


def prose(page):
    return _FENCED.sub("", page.read_text())


def name(page):
    return str(page.relative_to(ROOT))
