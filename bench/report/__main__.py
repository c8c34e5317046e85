import re
import sys
from pathlib import Path

from . import plots, tables, targets
from .rows import read


def main(rows_file: str, docs: str, *only: str) -> None:
    """Rewrites the named tables, or else all of them and the plots."""
    rows, page = read(Path(rows_file)), Path(docs, "performance.md")
    text = page.read_text()
    writers = {"targets": targets.table, **tables.ALL}
    for name in only or writers:
        start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
        if not (found := re.search(f"{start}.*{end}", text, re.DOTALL)):
            sys.exit(f"{page} lacks {start} or {end}")
        text = text.replace(found[0], f"{start}\n{writers[name](rows)}\n{end}")
    for op in () if only else ("get", "put"):
        plots.draw(rows, op, Path(docs, f"{op}.svg"))
    page.write_text(text)


main(*sys.argv[1:])
