"""Reads the rows that bench/compare saved, and formats their numbers."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20


class Figure(NamedTuple):
    """One contestant's result. The rate is in keys per second, latencies in ns per call, and CPU times in ns per key."""

    rate: float
    p50: float
    p99: float
    worst: float
    client_cpu: float
    server_cpu: float


class Row(NamedTuple):
    """One workload, with each contestant's figure by name. `table` may end in a transport, as in "idle shm"."""

    table: str
    op: str
    size: int
    clients: int
    batch: int
    zipf: bool
    figures: dict[str, Figure]
    stolen: float

    @property
    def plain(self) -> bool:
        return self.clients == self.batch == 1 and not self.zipf

    @property
    def work(self) -> str:
        shape = {f"{self.clients} clients": self.clients > 1, f"batches of {self.batch}": self.batch > 1, "Zipf": self.zipf}
        details = [text for text, applies in shape.items() if applies] + self.table.split()[1:]
        return ", ".join([f"{size_text(self.size)} {self.op}", *details])

    def best_peer(self, socket: str = "", store: str | tuple[str, ...] = ("Valkey", "memcached")) -> str:
        """Returns the name of the competitor's configuration with the highest rate, among those of this store and socket."""
        return max((name for name in self.figures if name.startswith(store) and name.endswith(socket)), key=self.rate)

    def rate(self, name: str) -> float:
        return self.figures[name].rate


def read(path: Path) -> list[Row]:
    rows = []
    for raw in map(json.loads, path.read_text().splitlines()):
        figures = {
            name: Figure(f["Rate"], f["P50"], f["P99"], f["Worst"], f["ClientCPU"], f["ServerCPU"]) for name, f in raw["Figures"].items()
        }
        rows.append(Row(raw["Table"], raw["Op"], raw["Size"], raw["Clients"], raw["Batch"], raw["Zipf"], figures, raw["Stolen"]))
    return rows


def of(rows: list[Row], table: str) -> list[Row]:
    """Returns a table's rows. There must be some, or a part of the page would vanish."""
    if found := [row for row in rows if row.table.startswith(table)]:
        return found
    raise SystemExit(f"no rows of {table!r} were measured")


def number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}" if value < 1000 else f"{float(f'{value:.3g}'):,.0f}"


def size_text(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB" if size >= KIB else f"{size} B"


def time_text(nanoseconds: float) -> str:
    return f"{number(nanoseconds / 1e6)} ms" if nanoseconds >= 1e6 else f"{number(nanoseconds / 1e3)} µs"


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))
