"""Reads the rows that bench/compare saved, and formats their numbers."""

import json
from pathlib import Path
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20
PEERS = ("Valkey", "memcached")


class Figure(NamedTuple):
    """One contestant's result. The rate is in keys per second, latencies in ns per call, and CPU times in ns per key."""

    rate: float
    p50: float
    p99: float
    client_cpu: float
    server_cpu: float
    other_cpu: float

    @property
    def cpu(self) -> float:
        return self.client_cpu + self.server_cpu


class Row(NamedTuple):
    """One workload, with each contestant's figure by name. bench/compare/race_test.go explains the fields."""

    name: str
    op: str
    size: int
    clients: int
    batch: int
    shared: bool
    delay: int
    figures: dict[str, Figure]
    values: dict[str, float]
    stolen: float

    @property
    def benchmark(self) -> str:
        return self.name.split("/")[0].lower()

    @property
    def leaf(self) -> str:
        return self.name.split("/")[-1]

    @property
    def single(self) -> bool:
        return self.clients == self.batch == 1

    @property
    def work(self) -> str:
        callers = f"{self.clients} {'callers' if self.shared else 'clients'}"
        details = {
            callers: self.clients > 1,
            f"batches of {self.batch}": self.batch > 1,
            "with a data folder": self.name.endswith("-folder"),
        }
        return ", ".join([f"{size_text(self.size)} {self.op}", *(text for text, applies in details.items() if applies)])

    def fastest(self, store: str | tuple[str, ...] = PEERS, *, unix: bool = False, having: str = "") -> str:
        """Returns the name of the competitors' fastest configuration over TCP, or with `unix` over any socket. It is "" if none ran."""
        names = (name for name in self.figures if name.startswith(store) and having in name and (unix or "Unix" not in name))
        return max(names, key=self.rate, default="")

    def rate(self, name: str) -> float:
        return self.figures[name].rate

    def ratio(self, ours: str, other: str) -> float:
        return self.rate(ours) / self.rate(other)


def read(path: Path) -> list[Row]:
    """Returns the latest row of each name, in the order in which the names first appear."""
    rows = {}
    for raw in map(json.loads, path.read_text().splitlines()):
        figures = {
            name: Figure(f["Rate"], f["P50"], f["P99"], f["ClientCPU"], f["ServerCPU"], f["OtherCPU"])
            for name, f in (raw["Figures"] or {}).items()
        }
        shape = raw["Op"], raw["Size"], raw["Clients"], raw["Batch"], raw["Shared"], raw["Delay"]
        rows[raw["Name"]] = Row(raw["Name"], *shape, figures, raw["Values"] or {}, raw["Stolen"])
    return list(rows.values())


def of(rows: list[Row], prefix: str) -> list[Row]:
    """Returns the rows whose names start with a prefix, such as "Stores/100B/"."""
    return [row for row in rows if row.name.startswith(prefix)]


def number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}" if value < 1000 else f"{float(f'{value:.3g}'):,.0f}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}×"


def size_text(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB" if size >= KIB else f"{size} B"


def time_text(nanoseconds: float) -> str:
    return f"{number(nanoseconds / 1e6)} ms" if nanoseconds >= 1e6 else f"{number(nanoseconds / 1e3)} µs"


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"
