"""The targets, and how the rows stand to them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from .rows import MIB, Row, markdown, number, of, time_text


class Result(NamedTuple):
    text: str
    holds: bool


def ratios(rows: list[Row], ours: str, other: str | Callable[[Row], str], least: float) -> list[Result]:
    results = []
    for row in rows:
        ratio = row.rate(ours) / row.rate(other if isinstance(other, str) else other(row))
        results.append(Result(f"{', '.join([row.work, *row.table.split()[1:]])}: {ratio:.2f}×", ratio >= least))
    return results


def streams(rows: list[Row]) -> list[Result]:
    bare, peer = ratios(rows, "ucx", "bare TCP", 0.85), [row.rate("ucx") / row.rate(row.best_peer("tcp")) for row in rows]
    return [Result(f"{b.text} and {p:.2f}×", b.holds or p >= 1.3) for b, p in zip(bare, peer, strict=True)]


def targets(rows: list[Row]) -> Iterator[tuple[str, list[Result]]]:
    single = [row for row in of(rows, "stores") if row.clients == 1 and not row.zipf and row.op != "mixed"]
    small, large = [row for row in single if row.size == 100], [row for row in single if row.plain and row.size in (MIB, 8 * MIB)]
    get, put = (row for row in small if row.plain)
    p99 = get.figures["shm"].p99 / get.figures[get.best_peer()].p99
    yield (
        "Same host, small get: 20× the better peer, with a lower p99",
        [*ratios([get], "shm", Row.best_peer, 20), Result(f"p99: {p99:.2f}×", p99 < 1)],
    )
    yield "Same host, small put: 3× the better peer", ratios([put], "shm", Row.best_peer, 3)
    yield "Same host, large values: 0.85× `memcpy`", ratios(large, "shm", "memcpy", 0.85)
    times = [figure.p50 for figure in of(rows, "views")[0].figures.values()]
    spread = max(times) / min(times)
    yield "A view takes the same time at any size, within 1.25×", [Result(f"slowest to fastest: {spread:.2f}×", spread <= 1.25)]
    yield "UCX over TCP, small values: the better peer over TCP", ratios(small, "ucx", lambda row: row.best_peer("tcp"), 1)
    yield "UCX over TCP, large values: 0.85× the bare stream, or 1.3× the better peer over TCP", streams(large)
    yield "Two replicas: 0.45× one", ratios(of(rows, "replicas"), "2", "1", 0.45)
    yield "Stock TensorStore: 1.5× a plain Go server over a map", ratios(of(rows, "tensorstore"), "remotedram", "plain server", 1.5)
    yield "zarr-python: ahead of its local store on `/dev/shm`", ratios(of(rows, "zarr"), "remotedram", "LocalStore", 1)
    (keys,) = of(rows, "keys")
    ours, bare = (keys.rate(f"{name} 100000") / keys.rate(f"{name} 10000000") for name in ("get", "read"))
    stall = max(figure.worst for row in of(rows, "stalls") for figure in row.figures.values())
    yield (
        "From 100,000 keys to 10 million: a get slows no more than a bare read, and no put takes 10 ms",
        [Result(f"{number(ours)}× against {number(bare)}×", ours <= bare), Result(f"slowest put: {time_text(stall)}", stall <= 10e6)],
    )
    yield "Beside 500 idle clients: 0.9× the rate alone", ratios(of(rows, "idle"), "crowded", "alone", 0.9)


def table(rows: list[Row]) -> str:
    return markdown(
        ["Target", "Met", "Missed"],
        ([target, *("<br>".join(r.text for r in results if r.holds == met) for met in (True, False))] for target, results in targets(rows)),
    )
