import platform
import re
import sys
from pathlib import Path

from . import page, plots, tables, targets
from .rows import Row, read


def machine() -> str:
    """Describes the machine that this program runs on, which must be the one that ran the benchmarks."""
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    return f"Measured on {len(models)} cores of {models[0]}, with Linux {platform.release().split('-')[0]}."


def steal_time(rows: list[Row]) -> str:
    stolen = [row.stolen for row in rows if row.figures] or [0]
    return f"CPU steal time was {sum(stolen) / len(stolen):.0%} on average, and {max(stolen):.0%} during the worst workload."


def main(rows_file: str, docs: str, *benchmarks: str) -> None:
    """Writes the rows of the named benchmarks into their tables and the targets, and leaves the other lines as they are.

    With "all", it writes every table that has rows anew.
    """
    rows, path, whole = read(Path(rows_file)), Path(docs, "performance.md"), benchmarks == ("all",)
    if not whole:
        names, measured = {name.lower() for name in benchmarks}, {row.benchmark for row in rows}
        if not names or not names <= measured:
            sys.exit(f"name the benchmarks to write: all, or some of {', '.join(sorted(measured))}")
        rows = [row for row in rows if row.benchmark in names]
    text = path.read_text()
    if whole:
        text = page.replace(text, "machine", f"{machine()} {steal_time(rows)}")
    note = "" if machine() in page.block(text, "machine") else f"\n\nThe latest figures in this table are from another machine. {machine()}"
    for name, write in {"targets": targets.table, **tables.ALL}.items():
        table = write(rows)
        if table.lines:
            text = page.replace(text, name, (table if whole else table.over(page.block(text, name))).markdown() + note)
    path.write_text(text)
    plots.draw_all(rows, Path(docs))


main(*sys.argv[1:])
