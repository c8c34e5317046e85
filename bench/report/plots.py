"""Throughput by size of value."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .rows import MIB, Row, of, size_text


def draw(rows: list[Row], op: str, path: Path) -> None:
    rows = [row for row in of(rows, "stores") if row.plain and row.op == op]
    lines = {
        "remotedram, shared memory": (["shm"] * len(rows), "o-"),
        "remotedram, UCX over TCP": (["ucx"] * len(rows), "s-"),
        "Valkey, its better socket": ([row.best_peer(store="Valkey") for row in rows], "^--"),
        "memcached, its better socket": ([row.best_peer(store="memcached") for row in rows], "v--"),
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
