"""The performance targets, and whether the measurements meet them. A target whose row was not measured has no line."""

from collections.abc import Iterator

from .page import Table
from .rows import MIB, Row, number, of, size_text, time_text, times, verdict

Line = list[str]


def at_least(workload: str, quantity: str, ratio: float, least: float) -> Line:
    return [workload, quantity, times(ratio), f"at least {number(least)}×", verdict(ratio >= least)]


def at_most(workload: str, quantity: str, ratio: float, most: float) -> Line:
    return [workload, quantity, times(ratio), f"at most {number(most)}×", verdict(ratio <= most)]


def gets_and_puts(rows: list[Row]) -> list[Row]:
    return [row for row in of(rows, "Stores/") if row.op != "mixed" and not row.shared]


def over_tcp(rows: list[Row]) -> Iterator[Line]:
    quantity = "`tcp` ÷ faster competitor"
    for row in gets_and_puts(rows):
        ours, theirs = row.figures["tcp"], row.figures[row.fastest()]
        ratio = ours.rate / theirs.rate
        if row.size == 100 and row.single:
            yield at_least(row.work, quantity, ratio, 1.5)
            yield at_most(row.work, f"CPU time: {quantity}", ours.cpu / theirs.cpu, 1)
        elif row.size == 100 and row.clients > 1:
            yield at_least(row.work, quantity, ratio, 1.2)
            yield at_most(row.work, f"p99: {quantity}", ours.p99 / theirs.p99, 1)
        elif row.size == 100:
            yield at_least(row.work, quantity, ratio, 2 if row.op == "get" else 1.3)
        elif row.size >= MIB and row.single:
            yield at_least(row.work, quantity, ratio, 1.3 if row.op == "get" else 1.05)


def on_one_host(rows: list[Row]) -> Iterator[Line]:
    quantity = "`shm` ÷ faster competitor on any socket"
    for row in gets_and_puts(rows):
        if row.single and row.size == 100:
            peer = row.fastest(unix=True)
            yield at_least(row.work, quantity, row.ratio("shm", peer), 20 if row.op == "get" else 3)
            if row.op == "get":
                yield at_most(row.work, f"p99: {quantity}", row.figures["shm"].p99 / row.figures[peer].p99, 1)
        elif row.single and row.size in (MIB, 8 * MIB):
            yield at_least(row.work, "`shm` ÷ `memcpy`", row.ratio("shm", "memcpy"), 0.85)
    for row in of(rows, "Views"):
        medians = [figure.p50 for figure in row.figures.values()]
        yield at_most("View and release", "p50: slowest size ÷ fastest size", max(medians) / min(medians), 1.25)


def replicas(rows: list[Row]) -> Iterator[Line]:
    for row in of(rows, "Replicas/"):
        for path in ("tcp", "shm"):
            yield at_least(row.work, f"Two replicas ÷ one, on `{path}`", row.ratio(f"{path} replicas=2", f"{path} replicas=1"), 0.45)
        if valkey := row.fastest("Valkey"):
            yield at_least(row.work, "Two replicas on `tcp` ÷ Valkey with `WAIT 1`", row.ratio("tcp replicas=2", valkey), 1.2)


def memory(rows: list[Row]) -> Iterator[Line]:
    for row in of(rows, "ManyKeys/memory"):
        overhead = row.values["overhead"]
        yield ["10 million keys", "Memory per key, beyond key and value", f"{overhead:.1f} B", "at most 56 B", verdict(overhead <= 56)]
    for row in of(rows, "Hits/zipf-0.99-100B"):
        ours, theirs = row.values["remotedram"], row.values["Valkey"]
        yield ["Cache of 100 B values", "Hit rate", f"{ours:.1%}", f"at least Valkey's {theirs:.1%}", verdict(ours >= theirs)]


def scale(rows: list[Row]) -> Iterator[Line]:
    for row in of(rows, "ManyKeys/listing-"):
        quantity = f"p99: during a listing of 10 million keys ÷ idle, on `{row.leaf.removeprefix('listing-')}`"
        yield at_most(row.work, quantity, row.figures["listing"].p99 / row.figures["idle"].p99, 2)
    for row in of(rows, "Locks/"):
        share = row.values["waiting"]
        yield [row.work, "Share of the time spent waiting for locks", f"{share:.2%}", "under 2%", verdict(share < 0.02)]
    for row in of(rows, "ManyKeys/get"):
        ours, bare = (row.ratio(f"{kind} few", f"{kind} many") for kind in ("get", "read"))
        yield at_most(row.work, "Slowdown from 100,000 keys to 10 million †", ours, bare)
    for row in of(rows, "ManyKeys/fill"):
        stall = max(row.values.values())
        yield [row.work, "Slowest put while filling to 10 million keys", time_text(stall), "at most 10 ms", verdict(stall <= 10e6)]
    for row in of(rows, "Idle/"):
        for op in ("get", "put"):
            quantity = f"With 500 idle clients ÷ alone, on `{row.leaf}`"
            yield at_least(row._replace(op=op).work, quantity, row.ratio(f"{op} crowded", f"{op} alone"), 0.9)
    clusters = {row.leaf: row.values for row in of(rows, "Large/")}
    if {"16", "64"} <= clusters.keys():
        for name in ("descriptors", "heap"):
            growth = clusters["64"][f"idle {name}"] / clusters["16"][f"idle {name}"]
            yield at_most("An idle node", f"{name.capitalize()}: with 64 nodes ÷ with 16", growth, 1.3)


def arrays(rows: list[Row]) -> Iterator[Line]:
    for row in of(rows, "TensorStore/"):
        yield at_least(row.work, "Stock TensorStore: remotedram ÷ plain Go server", row.ratio("remotedram", "plain server"), 1.5)
    for row in of(rows, "Zarr/"):
        yield at_least(row.work, "zarr-python: remotedram ÷ `LocalStore` in `/dev/shm`", row.ratio("remotedram", "LocalStore"), 1)
    for row in of(rows, "Codecs/"):
        workload, quantity = f"{row.work}, {row.leaf.rsplit('-', 1)[0]}", "Go ÷ TensorStore in `/dev/shm`, at its fastest"
        yield at_least(workload, quantity, row.ratio("remotedram", row.fastest("TensorStore")), 1)


def compound_values(rows: list[Row]) -> Iterator[Line]:
    for row in of(rows, "Stripes/"):
        yield at_least(f"{row.work}, replicas: {row.leaf}", "Striped over four limited links ÷ whole", row.ratio("striped", "whole"), 3.5)
    for row in of(rows, "Commits/"):
        median = row.figures["large"].p50
        yield ["Commit of one key in 100,000", f"p50, on `{row.leaf}`", time_text(median), "under 5 ms", verdict(median < 5e6)]
    for row in of(rows, "Weights/"):
        workload = f"{row.op.capitalize()} {row.size >> 30} GiB of weights"
        yield at_least(workload, "remotedram ÷ `memcpy`", row.ratio("remotedram", "memcpy"), 0.8)
        yield at_least(workload, "remotedram ÷ safetensors in `/dev/shm`", row.ratio("remotedram", "safetensors"), 2)


def kv_caches(rows: list[Row]) -> Iterator[Line]:
    for row in of(rows, "Traces/"):
        workload, values = f"Conversation trace in {row.leaf.replace('MiB', ' MiB')}", row.values
        ours, valkey = min(values["one node"], values["three nodes"]), max(values["allkeys-lru"], values["allkeys-lfu"])
        goal = f"at least exact LRU's {values['LRU']:.2%}, and above Valkey's {valkey:.2%}"
        yield [
            workload,
            "Prefix hit rate, the lower of one node and three",
            f"{ours:.2%}",
            goal,
            verdict(ours >= values["LRU"] and ours > valkey),
        ]
        yield [workload, "Resident blocks that are usable", f"{values['usable']:.2%}", "at least 98%", verdict(values["usable"] >= 0.98)]
    for row in of(rows, "Blocks/load"):
        workload = f"Load {row.batch} blocks of 1 MiB in Python"
        yield at_least(workload, "`shm` ÷ Valkey on any socket", row.ratio("shm", row.fastest("Valkey", unix=True)), 4)
        yield at_least(workload, "`tcp` ÷ Valkey", row.ratio("tcp", row.fastest("Valkey")), 1.5)
    for row in of(rows, "Blocks/match"):
        yield at_most(f"Match {row.batch:,} hashes in Python", "Time ÷ that of as many stats in Go", row.ratio("Go StatBatch", "shm"), 1.5)


def bucket_copies(rows: list[Row]) -> Iterator[Line]:
    for row in of(rows, "BucketCopies/"):
        workload = f"Copy {row.batch:,} objects of {size_text(row.size)} from S3"
        yield at_least(workload, "`rdram cp` ÷ the faster rclone", row.ratio("remotedram", row.fastest("rclone")), 0.9)


def backed_prefixes(rows: list[Row]) -> Iterator[Line]:
    for row in of(rows, "Backed/"):
        yield at_least(row.work, f"Second pass: backed prefix ÷ ordinary one, on `{row.leaf}`", row.ratio("backed", "ordinary"), 0.95)


def table(rows: list[Row]) -> Table:
    groups = over_tcp, on_one_host, replicas, memory, scale, arrays, compound_values, kv_caches, bucket_copies, backed_prefixes
    lines = [line for group in groups for line in group(rows)]
    return Table(["Workload", "Quantity", "Measured", "Target", "Result"], lines, labels=2)
