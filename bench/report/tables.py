"""The tables of measurements, by the names of their places in the page."""

import platform
import re
from collections.abc import Callable
from pathlib import Path

from .rows import MIB, Figure, Row, markdown, number, of, size_text, time_text


def cell(f: Figure) -> str:
    latency = f"<br>{time_text(f.p50)}, {time_text(f.p99)}" if f.p50 else ""
    return f"**{number(f.rate)}**{latency}<br>{number(f.client_cpu / 1e3)} + {number(f.server_cpu / 1e3)}"


def machine(rows: list[Row]) -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    stolen = [row.stolen for row in rows if len(row.figures) > 1]
    return (
        f"Measured on {len(models)} cores of {models[0]}, with Linux {platform.release().split('-')[0]}. "
        f"The machine's host took {sum(stolen) / len(stolen):.0%} of its time, and in the worst row {max(stolen):.0%}."
    )


def stores(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        peers = [row.best_peer(store="Valkey"), row.best_peer(store="memcached"), row.best_peer("tcp")]
        return [row.work, *(cell(row.figures[path]) for path in ("shm", "ucx", "grpc")), *(f"{cell(row.figures[p])}<br>{p}" for p in peers)]

    header = ["Work", "`shm`", "`ucx` over TCP", "`grpc`", "Valkey's best", "memcached's best", "The best over TCP"]
    return markdown(header, map(line, of(rows, "stores")))


def limits(rows: list[Row]) -> str:
    perftest = {row.size: number(row.rate("ucx_perftest")) for row in of(rows, "perftest")}
    return markdown(
        ["Work", "`memcpy`", "Bare TCP", "`ucx_perftest`"],
        (
            [row.work, *(number(row.rate(name)) if name in row.figures else "" for name in ("memcpy", "bare TCP")), perftest[row.size]]
            for row in of(rows, "stores")
            if row.plain and row.op != "mixed"
        ),
    )


def pairs(rows: list[Row]) -> str:
    kinds = {
        "tensorstore": ("Stock TensorStore, beside a plain server", "remotedram", "plain server"),
        "zarr": ("zarr-python, beside `/dev/shm`", "remotedram", "LocalStore"),
        "replicas": ("Two replicas beside one", "2", "1"),
        "idle": ("With 500 idle clients, and without", "crowded", "alone"),
    }
    return markdown(
        ["Comparison", "Work", "First", "Second"],
        (
            [title, ", ".join([row.work, *row.table.split()[1:]]), cell(row.figures[first]), cell(row.figures[second])]
            for table, (title, first, second) in kinds.items()
            for row in of(rows, table)
        ),
    )


def python(rows: list[Row]) -> str:
    def line(row: Row, ours: str, other: str, target: float | None) -> list[str]:
        ratio = row.rate(ours) / row.rate(other)
        verdict = "" if target is None else f"{target}×: {'met' if ratio >= target else 'missed'}"
        return [row.work, number(row.rate(ours)), f"{number(row.rate(other))} ({other})", f"{ratio:.2f}×", verdict]

    calls, workers = of(rows, "python"), of(rows, "workers")
    lines = [line(row, "Python", "Go", 0.95 if row.size >= MIB else 0.4 if row.op == "get" else None) for row in calls]
    lines += [line(row, "remotedram", other, target) for row in workers for other, target in (("files", 2), ("memcpy", None))]
    return machine(calls + workers) + "\n\n" + markdown(["Work", "Python, keys a second", "Beside", "Rate", "Target"], lines)


def scale(rows: list[Row]) -> str:
    (keys,), (views,) = of(rows, "keys"), of(rows, "views")
    lines = [
        [
            f"{int(count):,}",
            time_text(1e9 / keys.rate(f"get {count}")),
            time_text(1e9 / keys.rate(f"read {count}")),
            time_text(filling.worst),
        ]
        for row in of(rows, "stalls")
        for count, filling in row.figures.items()
    ]
    sizes = sorted(views.figures, key=int)
    return "\n\n".join(
        [
            markdown(["Keys", "100 B get", "Bare read of as much memory", "Slowest put while filling"], lines),
            markdown(
                ["Value", *(size_text(int(s)) for s in sizes)],
                [["View and release, p50", *(time_text(views.figures[s].p50) for s in sizes)]],
            ),
        ]
    )


def checkpoints(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        ours, theirs = row.rate("remotedram"), max(row.rate(name) for name in row.figures if name != "remotedram")
        return [f"{row.op.capitalize()} {row.size >> 30} GiB", time_text(1e9 / ours), time_text(1e9 / theirs), f"{ours / theirs:.2f}×"]

    rows = of(rows, "checkpoints")
    return machine(rows) + "\n\n" + markdown(["Work", "remotedram", "PyTorch on `/dev/shm`", "Rate"], map(line, rows))


def collectives(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        large = "pipelined" if row.op == "broadcast" else "scattered"
        names = ["shm selected", "Open MPI", "shm direct", f"shm {large}", "ucx direct", f"ucx {large}"]
        ours, theirs, *forced = (time_text(1e9 / row.rate(name)) for name in names)
        return [row.work, ours, theirs, f"{row.rate('shm selected') / row.rate('Open MPI'):.2f}×", *forced]

    rows = sorted(of(rows, "collectives"), key=lambda row: (row.op != "broadcast", row.size))
    header = ["Work", "remotedram", "Open MPI", "Rate", "Window, direct", "Window, large", "Keys, direct", "Keys, large"]
    return machine(rows) + "\n\n" + markdown(header, map(line, rows))


ALL: dict[str, Callable[[list[Row]], str]] = {
    "machine": machine,
    "stores": stores,
    "limits": limits,
    "pairs": pairs,
    "python": python,
    "scale": scale,
    "checkpoints": checkpoints,
    "collectives": collectives,
}
