"""The tables of measurements. Each cell has one number, and its unit is in the cell or in the column's header."""

import platform
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .rows import MIB, Figure, Row, markdown, number, of, size_text, time_text, verdict


class Metric(NamedTuple):
    title: str
    unit: str
    text: Callable[[Figure], str]


METRICS = [
    Metric("Throughput", "keys/s", lambda f: number(f.rate)),
    Metric("Median latency", "p50 per call", lambda f: time_text(f.p50)),
    Metric("Tail latency", "p99 per call", lambda f: time_text(f.p99)),
    Metric("Client CPU time", "µs/key", lambda f: number(f.client_cpu / 1e3)),
    Metric("Server CPU time", "µs/key", lambda f: number(f.server_cpu / 1e3)),
]


def machine(rows: list[Row]) -> str:
    """Describes the machine that this program runs on, which must be the one that ran the benchmarks."""
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    stolen = [row.stolen for row in rows if len(row.figures) > 1]
    return (
        f"Measured on {len(models)} cores of {models[0]}, with Linux {platform.release().split('-')[0]}. "
        f"CPU steal time was {sum(stolen) / len(stolen):.0%} on average, and {max(stolen):.0%} during the worst workload."
    )


def stores(rows: list[Row]) -> str:
    """Returns one table for each metric, and a last one that names the configuration behind each competitor's column."""

    def competitors(row: Row) -> list[str]:
        return [row.best_peer(store="Valkey"), row.best_peer(store="memcached"), row.best_peer("tcp")]

    rows, sections = of(rows, "stores"), {}
    theirs = ["Valkey", "memcached", "Faster competitor over TCP"]
    for metric in METRICS:
        header = ["Workload", *(f"{name} ({metric.unit})" for name in ("`shm`", "`ucx` over TCP", "`grpc`", *theirs))]
        lines = ([row.work, *(metric.text(row.figures[name]) for name in ("shm", "ucx", "grpc", *competitors(row)))] for row in rows)
        sections[metric.title] = markdown(header, lines)
    sections["Fastest configurations"] = markdown(["Workload", *theirs], ([row.work, *competitors(row)] for row in rows))
    return "\n\n".join(f"### {title}\n\n{table}" for title, table in sections.items())


def limits(rows: list[Row]) -> str:
    perftest = {row.size: number(row.rate("ucx_perftest")) for row in of(rows, "perftest")}
    return markdown(
        ["Workload", "`memcpy` (values/s)", "Bare TCP (values/s)", "`ucx_perftest` (values/s)"],
        (
            [row.work, *(number(row.rate(name)) if name in row.figures else "" for name in ("memcpy", "bare TCP")), perftest[row.size]]
            for row in of(rows, "stores")
            if row.plain and row.op != "mixed"
        ),
    )


def comparison(table: str, setups: dict[str, str], rows: list[Row]) -> str:
    """Returns a line for each workload and setup. `setups` maps a setup's name in the rows to its label on the page."""
    return markdown(
        ["Workload", "Setup", *(f"{metric.title} ({metric.unit})" for metric in METRICS)],
        (
            [row.work, label, *(metric.text(row.figures[name]) for metric in METRICS)]
            for row in of(rows, table)
            for name, label in setups.items()
        ),
    )


def python(rows: list[Row]) -> str:
    def line(row: Row, ours: str, baseline: str, target: float | None) -> list[str]:
        ratio = row.rate(ours) / row.rate(baseline)
        result = ["", ""] if target is None else [f"at least {target}×", verdict(ratio >= target)]
        return [row.work, baseline, number(row.rate(ours)), number(row.rate(baseline)), f"{ratio:.2f}×", *result]

    calls, workers = of(rows, "python"), of(rows, "workers")
    lines = [line(row, "Python", "Go", 0.95 if row.size >= MIB else 0.4 if row.op == "get" else None) for row in calls]
    lines += [line(row, "remotedram", baseline, target) for row in workers for baseline, target in (("files", 2), ("memcpy", None))]
    header = ["Workload", "Baseline", "Python client (keys/s)", "Baseline (keys/s)", "Python ÷ baseline", "Target", "Result"]
    return machine(calls + workers) + "\n\n" + markdown(header, lines)


def keys(rows: list[Row]) -> str:
    (reads,) = of(rows, "keys")
    return markdown(
        ["Keys in the node", "Mean time of a 100 B get", "Mean time of a bare memory read", "Slowest put while filling"],
        (
            [f"{int(count):,}", *(time_text(1e9 / reads.rate(f"{kind} {count}")) for kind in ("get", "read")), time_text(filling.worst)]
            for row in of(rows, "stalls")
            for count, filling in row.figures.items()
        ),
    )


def views(rows: list[Row]) -> str:
    (row,) = of(rows, "views")
    lines = ([size_text(int(size)), time_text(row.figures[size].p50)] for size in sorted(row.figures, key=int))
    return markdown(["Value size", "Median time to take and release a view"], lines)


def checkpoints(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        ours, theirs = row.rate("remotedram"), max(row.rate(name) for name in row.figures if name != "remotedram")
        return [f"{row.op.capitalize()} {row.size >> 30} GiB", time_text(1e9 / ours), time_text(1e9 / theirs), f"{ours / theirs:.2f}×"]

    rows = of(rows, "checkpoints")
    header = ["Workload", "Time with remotedram", "Time with files in `/dev/shm`", "remotedram's rate ÷ the files' rate"]
    return machine(rows) + "\n\n" + markdown(header, map(line, rows))


def collectives(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        large = "pipelined" if row.op == "broadcast" else "scattered"
        names = ["shm selected", "Open MPI", "shm direct", f"shm {large}", "ucx direct", f"ucx {large}"]
        ours, theirs, *forced = (time_text(1e9 / row.rate(name)) for name in names)
        return [row.work, ours, theirs, f"{row.rate('shm selected') / row.rate('Open MPI'):.2f}×", *forced]

    rows = sorted(of(rows, "collectives"), key=lambda row: (row.op != "broadcast", row.size))
    header = ["Call", "Time with remotedram", "Time with Open MPI", "remotedram's rate ÷ MPI's rate"]
    header += [f"Time over {medium}, {algorithm}" for medium in ("a window", "keys") for algorithm in ("`direct`", "large-call algorithm")]
    return machine(rows) + "\n\n" + markdown(header, map(line, rows))


# Each function's text goes between the page's markers <!-- NAME --> and <!-- end of NAME -->.
ALL: dict[str, Callable[[list[Row]], str]] = {
    "machine": machine,
    "stores": stores,
    "limits": limits,
    "tensorstore": partial(comparison, "tensorstore", {"remotedram": "remotedram", "plain server": "Plain Go server"}),
    "zarr": partial(comparison, "zarr", {"remotedram": "remotedram", "LocalStore": "`LocalStore` in `/dev/shm`"}),
    "replicas": partial(comparison, "replicas", {"2": "Two replicas", "1": "One replica"}),
    "idle": partial(comparison, "idle", {"crowded": "With idle clients", "alone": "Alone"}),
    "python": python,
    "keys": keys,
    "views": views,
    "checkpoints": checkpoints,
    "collectives": collectives,
}
