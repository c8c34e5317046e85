"""Edits the text between the page's markers <!-- NAME --> and <!-- end of NAME -->."""

import re
from typing import NamedTuple


class Table(NamedTuple):
    """A Markdown table. The first `labels` cells of a line tell it from the other lines."""

    header: list[str]
    lines: list[list[str]]
    labels: int = 1

    def markdown(self) -> str:
        return "\n".join(f"| {' | '.join(cells)} |" for cells in (self.header, ["---"] * len(self.header), *self.lines))

    def over(self, old: str) -> "Table":
        """Returns the table in `old` with these lines in place of its own. A table with other columns is replaced whole."""
        cells = [line[2:-2].split(" | ") for line in old.splitlines() if line.startswith("| ")]
        if cells[:1] != [self.header]:
            return self
        return self._replace(lines=list({tuple(line[: self.labels]): line for line in cells[2:] + self.lines}.values()))


def find(page: str, name: str) -> re.Match[str]:
    if found := re.search(f"<!-- {name} -->\n(.*?)<!-- end of {name} -->", page, re.DOTALL):
        return found
    raise SystemExit(f"the page lacks <!-- {name} --> or <!-- end of {name} -->")


def block(page: str, name: str) -> str:
    return find(page, name)[1]


def replace(page: str, name: str, text: str) -> str:
    start, end = find(page, name).span(1)
    return f"{page[:start]}{text}\n{page[end:]}"
