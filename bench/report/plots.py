"""Throughput by size of value."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .rows import MIB, Row, of, size_text

SIZES = 6
"""How many sizes of value BenchmarkStores has."""


def draw_all(rows: list[Row], folder: Path) -> None:
    """Draws each plot for which every size was measured."""
    for op in ("get", "put"):
        points = sorted((row for row in of(rows, "Stores/") if row.single and row.op == op), key=lambda row: row.size)
        if len(points) >= SIZES:
            draw(points, op, folder / f"{op}.svg")


def draw(rows: list[Row], op: str, path: Path) -> None:
    lines = {
        "remotedram, shared memory": (["shm"] * len(rows), "o-"),
        "remotedram, TCP": (["tcp"] * len(rows), "s-"),
        "Valkey, TCP": ([row.fastest("Valkey") for row in rows], "^--"),
        "memcached, TCP": ([row.fastest("memcached") for row in rows], "v--"),
        "memcpy": (["memcpy"] * len(rows), "k:"),
    }
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for label, (names, style) in lines.items():
        points = [(row.size, row.rate(name) * row.size / MIB) for row, name in zip(rows, names, strict=True) if name in row.figures]
        axes.loglog(*zip(*points, strict=True), style, label=label)
    axes.set_xticks([row.size for row in rows], [size_text(row.size) for row in rows])
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()
    axes.set(title=f"One client's {op}s, on the same host", xlabel="Size of value", ylabel="MiB/s")
    axes.grid(alpha=0.3)
    axes.legend()
    # The same rows give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": op}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
