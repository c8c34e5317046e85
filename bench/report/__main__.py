import re
import sys
from pathlib import Path

from . import plots, tables, targets
from .rows import read


def main(rows_file: str, docs: str) -> None:
    rows, page = read(Path(rows_file)), Path(docs, "performance.md")
    text = page.read_text()
    for name, write in {"targets": targets.table, **tables.ALL}.items():
        start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
        if not (found := re.search(f"{start}.*{end}", text, re.DOTALL)):
            sys.exit(f"{page} lacks {start} or {end}")
        text = text.replace(found[0], f"{start}\n{write(rows)}\n{end}")
    for op in ("get", "put"):
        plots.draw(rows, op, Path(docs, f"{op}.svg"))
    page.write_text(text)


main(*sys.argv[1:])
