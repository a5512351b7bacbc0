"""Finds the pages of the manual, and the blocks, commands, links and headings in them."""

import re
import shlex
import textwrap
from collections import Counter
from dataclasses import dataclass

from tests.launch import ROOT

SHELLS = ("sh", "bash", "shell")
_FENCE = re.compile(
    r"^[ \t]*(?P<mark>`{3,}|~{3,}) *(?P<language>\w*)[^\n`]*\n(?P<code>.*?)^[ \t]*(?P=mark) *$",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    line: int

    @property
    def commands(self):
        """Those of a shell block, without comments."""
        if self.language not in SHELLS:
            return []
        lines = self.code.replace("\\\n", " ").splitlines()
        return [shlex.join(words) for line in lines if (words := shlex.split(line, comments=True))]


class Page:
    def __init__(self, path):
        self.path = path
        text = path.read_text(encoding="utf-8")
        self.blocks = [
            Block(
                found["language"],
                textwrap.dedent(found["code"]),
                text.count("\n", 0, found.start("code")) + 1,
            )
            for found in _FENCE.finditer(text)
        ]
        self.prose = _FENCE.sub("", text)

    @property
    def python(self):
        return [block for block in self.blocks if block.language == "python"]

    @property
    def commands(self):
        return [command for block in self.blocks for command in block.commands]

    @property
    def spans(self):
        """What stands in backticks."""
        return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", self.prose)]

    @property
    def headings(self):
        return re.findall(r"^#+ +(.+)$", self.prose, re.MULTILINE)

    @property
    def anchors(self):
        """As GitHub derives them."""
        titles = (re.sub(r"\]\(.*?\)", "", heading).lower() for heading in self.headings)
        slugs = Counter(re.sub(r"[^\w\- ]", "", title).replace(" ", "-") for title in titles)
        return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}

    @property
    def links(self):
        """The relative ones, images included."""
        prose = re.sub(r"`[^`]+`", "", self.prose)
        targets = re.findall(
            r'\]\(([^)\s]+)|^\[[^\]]+\]: +(\S+)|\b(?:src|href)="(.+?)"', prose, re.M
        )
        return [each for each in map("".join, targets) if not re.match(r"[a-z]+:", each)]


_PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("examples/*.md")]
PAGES = {path.relative_to(ROOT).as_posix(): Page(path) for path in _PATHS}
