"""The performance targets, and whether the measurements meet them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from .rows import MIB, Row, markdown, number, of, time_text, verdict


class Result(NamedTuple):
    quantity: str
    workload: str
    measured: str
    target: str
    met: bool


def ratios(quantity: str, rows: list[Row], ours: str, other: str | Callable[[Row], str], least: float) -> Iterator[Result]:
    for row in rows:
        ratio = row.rate(ours) / row.rate(other if isinstance(other, str) else other(row))
        yield Result(quantity, row.work, f"{ratio:.2f}×", f"at least {least}×", ratio >= least)


def results(rows: list[Row]) -> Iterator[Result]:
    single = [row for row in of(rows, "stores") if row.clients == 1 and not row.zipf and row.op != "mixed"]
    small = [row for row in single if row.size == 100]
    large = [row for row in single if row.plain and row.size in (MIB, 8 * MIB)]
    get, put = (row for row in small if row.plain)

    p99 = get.figures["shm"].p99 / get.figures[get.best_peer()].p99
    yield from ratios("`shm` ÷ faster competitor", [get], "shm", Row.best_peer, 20)
    yield Result("p99 latency: `shm` ÷ faster competitor", get.work, f"{p99:.2f}×", "below 1×", p99 < 1)
    yield from ratios("`shm` ÷ faster competitor", [put], "shm", Row.best_peer, 3)
    yield from ratios("`shm` ÷ `memcpy`", large, "shm", "memcpy", 0.85)

    times = [figure.p50 for figure in of(rows, "views")[0].figures.values()]
    spread = max(times) / min(times)
    yield Result("Median latency: slowest size ÷ fastest size", "View and release", f"{spread:.2f}×", "at most 1.25×", spread <= 1.25)

    yield from ratios("`ucx` ÷ faster competitor, both over TCP", small, "ucx", lambda row: row.best_peer("tcp"), 1)
    yield from ratios("`ucx` ÷ faster competitor, both over TCP †", large, "ucx", lambda row: row.best_peer("tcp"), 1.3)
    yield from ratios("`ucx` over TCP ÷ bare TCP †", large, "ucx", "bare TCP", 0.85)
    yield from ratios("Two replicas ÷ one replica", of(rows, "replicas"), "2", "1", 0.45)
    yield from ratios("Stock TensorStore: remotedram ÷ plain Go server", of(rows, "tensorstore"), "remotedram", "plain server", 1.5)
    yield from ratios("zarr-python: remotedram ÷ `LocalStore` in `/dev/shm`", of(rows, "zarr"), "remotedram", "LocalStore", 1)

    (keys,) = of(rows, "keys")
    ours, bare = (keys.rate(f"{name} 100000") / keys.rate(f"{name} 10000000") for name in ("get", "read"))
    stall = max(figure.worst for row in of(rows, "stalls") for figure in row.figures.values())
    yield Result("Slowdown from 100,000 keys to 10 million ‡", keys.work, f"{number(ours)}×", f"at most {number(bare)}×", ours <= bare)
    yield Result("Slowest put while filling to 10 million keys", put.work, time_text(stall), "at most 10 ms", stall <= 10e6)
    yield from ratios("With 500 idle clients ÷ alone", of(rows, "idle"), "crowded", "alone", 0.9)


def table(rows: list[Row]) -> str:
    lines = ([r.quantity, r.workload, r.measured, r.target, verdict(r.met)] for r in results(rows))
    return markdown(["Quantity", "Workload", "Measured", "Target", "Result"], lines)
