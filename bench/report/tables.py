"""The tables of measurements. A cell has one number, or is empty if that was not measured."""

from collections.abc import Callable

from .page import Table
from .rows import MIB, Figure, Row, number, of, size_text, time_text, times, verdict

DETAILS = ["Keys/s", "p50", "p99", "CPU time per key"]


def rates(row: Row, *names: str) -> list[str]:
    return [number(row.rate(name)) if name in row.figures else "" for name in names]


def details(figure: Figure) -> list[str]:
    return [number(figure.rate), time_text(figure.p50), time_text(figure.p99), time_text(figure.cpu)]


def cores(figure: Figure, cpu: float) -> str:
    """Returns how many cores a CPU time per key kept busy."""
    return f"{cpu * figure.rate / 1e9:.2f}"


def competitors(row: Row) -> list[str]:
    return [*rates(row, row.fastest("Valkey"), row.fastest("memcached")), times(row.ratio("tcp", row.fastest()))]


COMPETITORS = ["Valkey", "memcached", "`tcp` ÷ faster competitor"]


def stores(rows: list[Row]) -> Table:
    def line(row: Row) -> list[str]:
        others = row.fastest(having="gomemcache"), "memcpy", "bare TCP"
        return [row.work, *rates(row, "shm", "tcp", "grpc"), *competitors(row), *rates(row, *others)]

    header = ["Workload", "`shm`", "`tcp`", "`grpc`", *COMPETITORS, "memcached with gomemcache", "`memcpy`", "Bare TCP"]
    return Table(header, [line(row) for row in of(rows, "Stores/")])


def latency(rows: list[Row]) -> Table:
    def line(row: Row) -> list[str]:
        ours, theirs = details(row.figures["tcp"])[1:], details(row.figures[row.fastest()])[1:]
        shm = time_text(row.figures["shm"].p50) if "shm" in row.figures else ""
        return [row.work, shm, *(cell for pair in zip(ours, theirs, strict=True) for cell in pair), row.fastest()]

    pairs = [f"{metric}, {who}" for metric in ("p50", "p99", "CPU time") for who in ("`tcp`", "competitor")]
    return Table(["Workload", "p50, `shm`", *pairs, "Faster competitor"], [line(row) for row in of(rows, "Stores/") if row.op != "mixed"])


def delay_line(rows: list[Row]) -> Table:
    def line(small: Row, large: Row) -> list[str]:
        pings, stream = small.figures["bare TCP"], large.figures["bare TCP"]
        ping_pong = time_text(1e9 / pings.rate), cores(pings, pings.other_cpu)
        return [time_text(small.delay), *ping_pong, number(stream.rate * large.size / MIB), cores(stream, stream.other_cpu)]

    small, large = ([row for row in of(rows, f"Delay/{size}/get") if row.single] for size in ("100B", "8MiB"))
    return Table(
        ["Delay", "Measured round trip", "The line's cores in a ping-pong", "Stream (MiB/s)", "The line's cores in a stream"],
        [line(one, other) for one in small for other in large if one.delay == other.delay],
    )


def delay(rows: list[Row]) -> Table:
    ordered = sorted(of(rows, "Delay/"), key=lambda row: (row.delay, row.size))
    lines = [[time_text(row.delay), row.work, *rates(row, "tcp"), *competitors(row), *rates(row, "bare TCP")] for row in ordered]
    return Table(["Delay", "Workload", "`tcp`", *COMPETITORS, "Bare TCP"], lines, labels=2)


def tls(rows: list[Row]) -> Table:
    def line(row: Row) -> list[str]:
        names = "tcp", row.fastest()
        return [row.work, *rates(row, *names), times(row.ratio(*names)), *(time_text(row.figures[name].p99) for name in names)]

    return Table(["Workload", "`tcp`", "Valkey", "`tcp` ÷ Valkey", "p99, `tcp`", "p99, Valkey"], [line(row) for row in of(rows, "TLS/")])


def replicas(rows: list[Row]) -> Table:
    lines = []
    for row in of(rows, "Replicas/"):
        counts = {1: "one replica", 2: "two replicas"}
        setups = {f"{path} replicas={count}": f"`{path}`, {text}" for path in ("tcp", "shm") for count, text in counts.items()}
        setups |= {name: name for name in row.figures if name.startswith("Valkey")}
        lines += [[row.work, label, *details(row.figures[name])] for name, label in setups.items()]
    return Table(["Workload", "Setup", *DETAILS], lines, labels=2)


def keys(rows: list[Row]) -> Table:
    lines = [
        [count, *(time_text(1e9 / reads.rate(f"{kind} {node}")) for kind in ("get", "read")), time_text(fill.values[node])]
        for reads in of(rows, "ManyKeys/get")
        for fill in of(rows, "ManyKeys/fill")
        for node, count in (("few", "100,000"), ("many", "10,000,000"))
    ]
    return Table(["Keys in the node", "Mean time of a 100 B get", "Mean time of a bare memory read", "Slowest put while filling"], lines)


def listing(rows: list[Row]) -> Table:
    setups = {"idle": "Nothing", "listing": "A listing of the same node", "control": "A listing of another node"}
    lines = []
    for row in of(rows, "ManyKeys/listing-"):
        for name, label in setups.items():
            figure = row.figures[name]
            lines.append(
                [f"`{row.leaf.removeprefix('listing-')}`", label, *details(figure)[:3], cores(figure, figure.cpu + figure.other_cpu)]
            )
    return Table(["Path", "Beside the puts", "Puts/s", "p50", "p99", "Busy cores, all processes"], lines, labels=2)


def locks(rows: list[Row]) -> Table:
    lines = [[row.work, number(row.values["rate"]), f"{row.values['waiting']:.2%}"] for row in of(rows, "Locks/")]
    return Table(["Workload", "Keys/s", "Share of the time spent waiting for locks"], lines)


def idle(rows: list[Row]) -> Table:
    def line(row: Row, op: str) -> list[str]:
        names = f"{op} alone", f"{op} crowded"
        return [f"`{row.leaf}`", row._replace(op=op).work, *rates(row, *names), *(time_text(row.figures[name].p99) for name in names)]

    header = ["Path", "Workload", "Keys/s alone", "Keys/s with idle clients", "p99 alone", "p99 with idle clients"]
    return Table(header, [line(row, op) for row in of(rows, "Idle/") for op in ("get", "put")], labels=2)


def bursts(rows: list[Row]) -> Table:
    setups = {"idle": "Nothing", "shm 100B": "100 B puts on `shm`", "tcp 100B": "100 B puts on `tcp`", "tcp 64MiB": "64 MiB puts on `tcp`"}
    lines = [[label, *details(row.figures[name])[1:3]] for row in of(rows, "Bursts") for name, label in setups.items()]
    return Table(["Beside the gets", "p50", "p99"], lines)


def views(rows: list[Row]) -> Table:
    lines = [[size_text(int(size)), time_text(row.figures[size].p50)] for row in of(rows, "Views") for size in sorted(row.figures, key=int)]
    return Table(["Value size", "Median time to take and release a view"], lines)


def start(rows: list[Row]) -> Table:
    def line(row: Row) -> list[str]:
        one, many = row.figures["one core"].p50, row.figures["all cores"].p50
        return [f"{row.size >> 30} GiB", time_text(one), time_text(many), times(one / many)]

    return Table(["`--memory`", "Time on one core", "Time on all cores", "Speed-up"], [line(row) for row in of(rows, "Start/")])


def arrays(rows: list[Row]) -> Table:
    def line(library: str, row: Row, baseline: str) -> list[str]:
        figures = row.figures["remotedram"], row.figures[baseline]
        return [library, row.work, *(number(f.rate) for f in figures), *(time_text(f.cpu) for f in figures)]

    lines = [line("TensorStore", row, "plain server") for row in of(rows, "TensorStore/")]
    lines += [line("zarr-python", row, "LocalStore") for row in of(rows, "Zarr/")]
    pairs = [f"{metric}, {who}" for metric in ("Chunks/s", "CPU time per chunk") for who in ("remotedram", "baseline")]
    return Table(["Library", "Workload", *pairs], lines, labels=2)


def codecs(rows: list[Row]) -> Table:
    def line(row: Row) -> list[str]:
        speeds = (number(row.rate(name) * row.size / MIB) for name in ("remotedram", "TensorStore", "TensorStore, reusing"))
        return [row.leaf.rsplit("-", 1)[0], size_text(row.size), times(row.values["ratio"]), *speeds]

    header = ["Codec", "Chunk", "Compression", "Go (MiB/s)", "TensorStore, new memory (MiB/s)", "TensorStore, reused memory (MiB/s)"]
    return Table(header, [line(row) for row in of(rows, "Codecs/")], labels=2)


def python(rows: list[Row]) -> Table:
    def line(row: Row, baseline: str, label: str, target: float | None) -> list[str]:
        ratio = row.ratio("Python", baseline)
        result = ["", ""] if target is None else [f"at least {target}×", verdict(ratio >= target)]
        return [row.work, label, *rates(row, "Python", baseline), times(ratio), *result]

    lines = []
    for row in of(rows, "Python/"):
        if row.leaf == "workers":
            lines += [line(row, "files", "files", 2), line(row, "memcpy", "memcpy", None)]
        else:
            lines.append(line(row, "shm", "Go", 0.95 if row.size >= MIB else 0.4 if row.op == "get" else None))
    header = ["Workload", "Baseline", "Python client (keys/s)", "Baseline (keys/s)", "Python ÷ baseline", "Target", "Result"]
    return Table(header, lines, labels=2)


def checkpoints(rows: list[Row]) -> Table:
    def line(row: Row) -> list[str]:
        ours, theirs = row.rate("remotedram"), max(row.rate(name) for name in row.figures if name != "remotedram")
        return [f"{row.op.capitalize()} {row.size >> 30} GiB", time_text(1e9 / ours), time_text(1e9 / theirs), times(ours / theirs)]

    header = ["Workload", "Time with remotedram", "Time with files in `/dev/shm`", "remotedram's rate ÷ the files' rate"]
    return Table(header, [line(row) for row in of(rows, "Checkpoints/")])


def orbax(rows: list[Row]) -> Table:
    def line(row: Row) -> list[str]:
        ours, *theirs = (row.rate(name) for name in ("remotedram", "defaults", "plain"))
        return [
            f"{row.op.capitalize()} {row.size >> 30} GiB",
            *(time_text(1e9 / rate) for rate in (ours, *theirs)),
            times(ours / max(theirs)),
        ]

    header = ["Workload", "remotedram", "`/dev/shm`, defaults", "`/dev/shm`, plain", "remotedram's rate ÷ the faster one's"]
    return Table(header, [line(row) for row in of(rows, "Orbax/")])


def weights(rows: list[Row]) -> Table:
    def line(row: Row) -> list[str]:
        durations = (time_text(1e9 / row.rate(name)) for name in ("remotedram", "memcpy", "safetensors"))
        return [f"{row.op.capitalize()} {row.size >> 30} GiB", *durations]

    return Table(["Workload", "remotedram", "`memcpy`", "safetensors in `/dev/shm`"], [line(row) for row in of(rows, "Weights/")])


def bucket_copies(rows: list[Row]) -> Table:
    def line(row: Row) -> list[str]:
        speeds = (number(row.rate(name) * row.size / MIB) for name in ("remotedram", "rclone", "rclone tuned"))
        return [f"{row.batch:,} of {size_text(row.size)}", str(row.clients), *speeds]

    header = ["Objects", "At once", "`rdram cp` (MiB/s)", "rclone (MiB/s)", "rclone, tuned (MiB/s)"]
    return Table(header, [line(row) for row in of(rows, "BucketCopies/")])


def stripes(rows: list[Row]) -> Table:
    lines = [
        [row.leaf, *(number(row.rate(name) * row.size / MIB) for name in ("whole", "striped", "stream"))] for row in of(rows, "Stripes/")
    ]
    return Table(["Replicas", "Whole (MiB/s)", "Striped (MiB/s)", "Striped, as a stream (MiB/s)"], lines)


def commits(rows: list[Row]) -> Table:
    def line(row: Row) -> list[str]:
        commit = row.figures["large"]
        return [f"`{row.leaf}`", time_text(commit.p50), time_text(commit.p99), time_text(row.figures["put"].p50)]

    return Table(
        ["Path", "p50 of a transaction", "p99 of a transaction", "p50 of a plain put"], [line(row) for row in of(rows, "Commits/")]
    )


def collectives(rows: list[Row]) -> Table:
    def line(row: Row) -> list[str]:
        large = "pipelined" if row.op == "broadcast" else "scattered"
        names = ["shm selected", "Open MPI", "shm direct", f"shm {large}", "tcp direct", f"tcp {large}"]
        ours, theirs, *forced = (time_text(1e9 / row.rate(name)) if name in row.figures else "" for name in names)
        return [row.work, ours, theirs, times(row.ratio("shm selected", "Open MPI")), *forced]

    header = ["Call", "Time with remotedram", "Time with Open MPI", "remotedram's rate ÷ MPI's rate"]
    header += [f"Time over {medium}, {algorithm}" for medium in ("a window", "keys") for algorithm in ("`direct`", "large-call algorithm")]
    return Table(header, [line(row) for row in of(rows, "Collectives/")])


def hits(rows: list[Row]) -> Table:
    patterns = {
        "zipf-0.99": ["Steady", "0.99"],
        "zipf-0.7": ["Steady", "0.7"],
        "scans": ["With scans", "0.99"],
        "shifting": ["Shifting", "0.99"],
    }

    def line(row: Row) -> list[str]:
        pattern, size = row.leaf.rsplit("-", 1)
        ours, theirs = row.values["remotedram"], row.values["Valkey"]
        sizes = "Varied" if size == "mixed" else f"{int(size.removesuffix('B')):,} B"
        return [*patterns[pattern], sizes, f"{ours:.1%}", f"**{theirs:.1%}**" if theirs > ours else f"{theirs:.1%}"]

    header = ["Request pattern", "Zipf exponent", "Value size", "remotedram's hit rate", "Valkey's hit rate"]
    return Table(header, [line(row) for row in of(rows, "Hits/")], labels=3)


def traces(rows: list[Row]) -> Table:
    names = ("one node", "three nodes", "LRU", "allkeys-lru", "allkeys-lfu", "usable")
    lines = [[row.leaf.replace("MiB", " MiB"), *(f"{row.values[name]:.2%}" for name in names)] for row in of(rows, "Traces/")]
    header = ["Memory", "One node", "Three nodes", "Exact LRU", "Valkey, `allkeys-lru`", "Valkey, `allkeys-lfu`", "Usable blocks"]
    return Table(header, lines)


def blocks(rows: list[Row]) -> Table:
    lines = [
        [f"{row.op.capitalize()} {row.batch:,} blocks", name, time_text(figure.p50)]
        for row in of(rows, "Blocks/")
        for name, figure in row.figures.items()
    ]
    return Table(["Call", "Contestant", "p50"], lines, labels=2)


def backed_prefixes(rows: list[Row]) -> Table:
    lines = [[row.work, f"`{row.leaf}`", *rates(row, "backed", "ordinary")] for row in of(rows, "Backed/")]
    return Table(["Workload", "Path", "Backed prefix", "Ordinary prefix"], lines, labels=2)


def large_clusters(rows: list[Row]) -> Table:
    def line(row: Row) -> list[str]:
        values = row.values
        footprints = [
            f"{values[f'{kind} descriptors']:.0f}, {values[f'{kind} heap'] / 2**20:.1f} MiB" for kind in ("idle", "busy", "leader")
        ]
        return [row.leaf, time_text(values["form"]), time_text(values["heal"]), f"{values['peers']:.0f}", *footprints]

    header = [
        "Nodes",
        "Time to form",
        "Longest time to heal",
        "Most peers of a node",
        "An idle node",
        "A node after writes",
        "The idle leader",
    ]
    return Table(header, [line(row) for row in of(rows, "Large/")])


# Each function's table goes between the page's markers of the same name.
WRITERS = (
    stores,
    latency,
    delay_line,
    delay,
    tls,
    replicas,
    keys,
    listing,
    locks,
    idle,
    large_clusters,
    bursts,
    views,
    start,
    arrays,
    codecs,
    python,
    checkpoints,
    orbax,
    stripes,
    bucket_copies,
    backed_prefixes,
    commits,
    weights,
    collectives,
    hits,
    traces,
    blocks,
)
ALL: dict[str, Callable[[list[Row]], Table]] = {write.__name__.replace("_", " "): write for write in WRITERS}
