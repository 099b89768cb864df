"""Farhand's targets. Most are ratios within one run, since figures move with the machine."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence

from benchmarks.arrays import IN_PLACE, LARGE, name_of
from benchmarks.checks import loops, scaling, transforms
from benchmarks.peers import PEERS
from benchmarks.results import Results
from benchmarks.workloads import STEPS_PER_READ, WORKLOADS


@dataclasses.dataclass(frozen=True)
class Goal:
    """A bound on `ours / theirs`, or on `ours` alone. With no bound, it is only reported.

    For a speed-up, the figures are times, and the bound is on `theirs / ours`.
    """

    work: str
    ours: float | None
    theirs: float | None = None
    against: str = ""
    at_least: float | None = None
    at_most: float | None = None
    is_speedup: bool = False

    @property
    def value(self) -> float | None:
        """What the bound applies to, unless a figure is missing."""
        if not self.against:
            return self.ours
        if self.ours is None or self.theirs is None:
            return None
        return self.theirs / self.ours if self.is_speedup else self.ours / self.theirs

    @property
    def is_met(self) -> bool | None:
        if self.value is None:
            return None
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most


def goals(results: Results, *topics: str) -> list[Goal]:
    """Returns the goals of some topics, or of all."""
    groups = [group for topic in topics or TOPICS for group in TOPICS[topic]]
    return [goal for group in groups for goal in group(results)]


def _title(name: str, note: str = "") -> str:
    workload = WORKLOADS[name]
    return f"{workload.title}{note and ', '}{note} ({workload.unit})"


def _versus(results: Results, name: str, peer: str, **bound: float) -> Goal:
    theirs = results.figure(name, peer)
    return Goal(_title(name), results.figure(name), theirs, PEERS[peer].title, **bound)


def _ops(results: Results) -> Iterator[Goal]:
    yield _versus(results, "chain", "tensorflow", at_least=35)
    on, off = (results.figure("metrics", key=key) for key in ("on", "off"))
    yield Goal(_title("chain", "metrics on"), on, off, "Metrics off", at_least=0.97)
    yield _versus(results, "trip", "tensorflow", at_most=0.6)
    yield _versus(results, "trip", "grpcio", at_most=1.4)
    for name, bound in ("trip", 5), ("across", None):
        busy, quiet = results.figure("busy", key=name), results.figure(name)
        yield Goal(_title(name, "busy worker"), busy, quiet, "Quiet", at_most=bound)
    yield _versus(results, "start", "tensorflow", at_most=0.1)
    yield Goal(_title("idle"), results.figure("idle"), at_most=70)


def _training(results: Results) -> Iterator[Goal]:
    for name, bound in ("step", 25), ("traced", 2):
        goal = _versus(results, name, "tensorflow", at_least=bound)
        yield goal
        by_hand = results.figure("updates", key=name)
        yield dataclasses.replace(goal, work=_title(name, "`assign_sub`"), ours=by_hand)
    eager, local = results.figure("step"), results.figure("traced", "numpy")
    yield Goal(_title("step"), eager, local, PEERS["numpy"].title, at_least=0.6)


def _gpt(results: Results) -> Iterator[Goal]:
    for place, work, peer, bounds in (
        ("whole", "GPT step", "PyTorch", (1.1, 1.3)),
        ("sharded", "GPT step, fully sharded on two", "PyTorch's FSDP", (1, 1)),
    ):
        theirs = results.figure("training", key=f"{place} torch")
        for way, bound in zip(("traced", "eager"), bounds, strict=True):
            ours = results.figure("training", key=f"{place} {way}")
            yield Goal(f"{work}, {way} (s)", ours, theirs, peer, at_most=bound)
    ours, theirs = (results.figure("generation", key=key) for key in ("by layers", "transformers"))
    yield Goal("GPT-2 generation (tokens/s)", ours, theirs, "transformers", at_least=1)


def _delays(results: Results) -> Iterator[Goal]:
    for name, workload in WORKLOADS.items():
        if not workload.delay or workload.work == "trip":
            continue
        delayed, direct = results.figure(name), results.figure(workload.work)
        if workload.work == "chain":
            yield Goal(_title(name), delayed, direct, "No delay", at_least=0.9)
            continue
        # No batching can spare a read its round trip.
        allowed = direct and STEPS_PER_READ / (STEPS_PER_READ / direct + workload.delay)
        yield Goal(_title(name), delayed, allowed, "No delay but the read's", at_least=0.9)


def _kernels(results: Results) -> Iterator[Goal]:
    for name, bound in ("matmul", 1.1), ("elementwise", 0.75), ("sum", 0.75):
        yield _versus(results, name, "numpy", at_most=bound)
    fused, local = results.figure("fused"), results.figure("unfused", "numpy")
    yield Goal(_title("fused"), fused, local, PEERS["numpy"].title, at_most=0.5)
    for write in ("x[i] = v", "x[i] += v", "x[i] = x[j]"):
        large, small = (results.figure("writes", key=f"{write}, 1 {u}") for u in ("GiB", "MiB"))
        yield Goal(f"10,000 of `{write}` on 1 GiB (ms)", large, small, "On 1 MiB", at_most=2)
    for size in "small", "large":
        speed, share = (
            results.figure("kernels", key=f"{key}, {size}")
            for key in ("speed", "share that keep up")
        )
        yield Goal(f"Kernels' mean speed beside NumPy's, {size}", speed)
        yield Goal(f"Share of kernels that keep up with NumPy's, {size}", share, at_least=0.9)


def _loops(results: Results) -> Iterator[Goal]:
    add = results.figure("loops", key="v + v")
    for name, bound in [
        ("A[i, 3] = 1.5", 2.2),
        ("A[i, :i] -= v[:i]", 5.6),
        ("A[i, 3] -= A[i, :3] @ A[:3, 3]", 8.2),
        ("np.sum(v)", 2.2),
        ("np.dot(v, v)", 2.2),
        ("v[mask] = np.sqrt(v[mask])", None),
        ("v[mask].sum()", None),
    ]:
        yield Goal(
            f"`{name}` (µs)", results.figure("loops", key=name), add, "`v + v`", at_most=bound
        )
    for name in loops.KERNELS:
        ours, local = (results.figure("loops", key=key) for key in (name, f"{name}, NumPy"))
        yield Goal(f"Small loop: {name} (µs)", ours, local, PEERS["numpy"].title)


def _transforms(results: Results) -> Iterator[Goal]:
    for name, torchs in transforms.WORKS.items():
        ours, theirs = (results.figure("transforms", key=key) for key in (name, torchs))
        bound = 1 if torchs == "RNN" else 1.5
        yield Goal(f"Gradients: {name} (ms)", ours, theirs, "PyTorch", at_most=bound)


def _moves(results: Results) -> Iterator[Goal]:
    for name, bound in ("put", 1), ("get", 1.5), ("across", 1.25):
        goal = _versus(results, name, "dask", at_least=bound)
        yield goal
        if name != "get":  # whose result is the caller's own array, and so always fresh
            fresh = results.figure("moves", key=f"lane {name}")
            yield dataclasses.replace(goal, work=_title(name, "fresh buffer"), ours=fresh)
        alone = results.figure("moves", key=f"grpc {name}")
        like, title = "put" if name == "put" else "get", _title(name, "gRPC alone")
        yield Goal(title, alone, results.figure(like, "grpcio"), "Bare grpcio", at_least=0.8)
        yield Goal(title, alone, results.figure("moves", key=f"tls {like}"), "Bare grpcio with TLS")
    for bulk, path in ("lane", "the lane"), ("grpc", "gRPC"):
        peaks = [results.figure("moves", key=f"{bulk} {n} peak") for n in ("put", "get", "across")]
        highest = max((peak for peak in peaks if peak is not None), default=None)
        yield Goal(f"Peak memory of the worst move over {path} (tensors)", highest, at_most=1.2)
    yield _versus(results, "get-writable", "ray", at_least=1)
    yield _versus(results, "across", "ray", at_least=0.8)
    for pattern in ("in a stream", "there and back"):
        cost = results.figure("copies", key=pattern)
        yield Goal(f"CPU for a small copy between workers, {pattern} (µs)", cost)


def _encryption(results: Results) -> Iterator[Goal]:
    on, off = (results.figure("encryption", key=key) for key in ("on", "off"))
    yield Goal(_title("chain", "encrypted"), on, off, "In clear", at_least=0.9)
    for name in ("put", "get", "across"):
        ours, dask = (results.figure("encryption", key=f"{s} {name}") for s in ("farhand", "dask"))
        yield Goal(_title(name, "encrypted"), ours, dask, "Dask with TLS", at_least=1)


def _spilling(results: Results) -> Iterator[Goal]:
    for name in ("make", "read", "update"):
        rate = results.figure("spilling", key=name)
        yield Goal(f"Four times the memory limit: {name} (GB/s)", rate)
    resident, allowed = (results.figure("spilling", key=key) for key in ("resident", "allowed"))
    work = "Four times the memory limit: resident (MB)"
    yield Goal(work, resident, allowed, "1.25 times the limit, and 100 MB", at_most=1)
    for name in ("in one line", "statistics first"):
        ours, dask = (results.figure("beyond_memory", key=key) for key in (name, "dask"))
        work = f"Four times a cluster's limit: standardised, {name}, and multiplied (s)"
        yield Goal(work, ours, dask, "Dask", at_most=1)
    ours, dask, client = (results.figure("climate", key=x) for x in ("farhand", "dask", "client"))
    work = "Anomalies and their modes, in xarray, from a Zarr store"
    yield Goal(f"{work} (s)", ours, dask, "xarray on Dask", at_most=1)
    yield Goal(f"{work}: the client's peak (MB)", client, at_most=300)


def _recovery(results: Results) -> Iterator[Goal]:
    for name in ("chain", "eager step", "stencil", "anomaly", "transpose"):
        on, off = (results.figure("recovery", key=f"{name} {state}") for state in ("on", "off"))
        yield Goal(f"With recovery: {name} (runs/s)", on, off, "recover=False", at_least=0.9)
    ours, dask = (results.figure("recovery", key=f"{s} put") for s in ("farhand", "dask"))
    yield Goal(_title("put", "with recovery"), ours, dask, "Dask", at_least=1)
    log = results.figure("recovery", key="log")
    yield Goal("With recovery: the client's log (MiB)", log, at_most=256)
    ours, dask = (results.figure("pause", key=f"{s} pause") for s in ("farhand", "dask"))
    yield Goal("The pause after a kill late in a long run (s)", ours, dask, "Dask", at_most=0.2)


def _speed(
    results: Results, programs: Sequence[str], ours: str, theirs: str, at_least: float
) -> Goal:
    """Compares times, as a geometric mean if there are several programs."""

    def seconds(peer: str) -> float | None:
        times = [took for name in programs if (took := results.figure(name_of(name), peer))]
        if len(times) < len(programs):
            return None
        return statistics.geometric_mean(times) if len(times) > 1 else times[0]

    work = "the large programs, geometric mean (s)" if len(programs) > 1 else f"`{programs[0]}`"
    title, against = f"{PEERS[ours].title}: {work}", PEERS[theirs].title
    return Goal(title, seconds(ours), seconds(theirs), against, at_least, is_speedup=True)


def _worst(results: Results, ours: str, theirs: str, at_least: float) -> Goal:
    """Returns the goal of the large program with the least speed-up."""
    each = [_speed(results, [name], ours, theirs, at_least) for name in LARGE]
    worst = min(each, key=lambda goal: goal.value or 0)
    return dataclasses.replace(worst, work=f"{worst.work}, its worst large program")


def _one_worker(results: Results) -> Iterator[Goal]:
    yield _speed(results, LARGE, "worker", "local", at_least=1.6)
    yield _worst(results, "worker", "local", at_least=0.95)
    for name, bound in ({"pricing": 2.5, "stencil": 2} | dict.fromkeys(IN_PLACE, 1.2)).items():
        yield _speed(results, [name], "worker", "local", at_least=bound)


def _mesh(results: Results) -> Iterator[Goal]:
    for peer, bound in ("dask-array", 3.5), ("dtensor", 1.5), ("jax", 1):
        yield _speed(results, LARGE, "mesh", peer, at_least=bound)
        yield _worst(results, "mesh", peer, at_least=1)
    yield _worst(results, "mesh", "worker", at_least=1 / 1.3)
    yield _speed(results, ["small"], "mesh", "worker", at_least=1 / 2)


def _scaling(results: Results) -> Iterator[Goal]:
    def figure(key: str) -> float | None:
        return results.figure("scaling", key=key)

    for count in scaling.CPU_WORKERS:
        work = f"Client CPU for an op on a mesh of {count} (µs)"
        yield Goal(
            work, figure(f"{count} add"), figure("plain"), "A plain op", at_most=2 + count / 4
        )
    few, many = scaling.TRAFFIC_WORKERS
    for name in "stencil", "product":
        step = f"A {name} step on {many} workers"
        for key in "bytes", "messages":
            ours, first = (figure(f"{count} {name} {key}") for count in (many, few))
            growth = math.log2(many) / math.log2(few)
            yield Goal(f"{step}: {key} from each", ours, first, f"On {few}", at_most=growth)
        ours, first = (figure(f"{count} {name} client") for count in (many, few))
        yield Goal(f"{step}: client CPU (µs)", ours, first, f"On {few}")


def _collectives(results: Results) -> Iterator[Goal]:
    yield _versus(results, "reduce", "gloo", at_most=0.91)
    yield _versus(results, "reduce-small", "gloo", at_most=1)
    for ranks in (2, 4, 8):
        sent, least = (results.figure("traffic", key=f"{ranks} {k}") for k in ("sent", "least"))
        work = f"Sent by a rank of {ranks} in an all-reduce (MB)"
        yield Goal(work, sent, least, "2 (n - 1) / n", at_most=1.05)
    for workers in (2, 8, 32):
        cost, least = (results.figure("parallel", key=key) for key in (str(workers), "least"))
        work = f"Client CPU for each op and component, {workers} workers (µs)"
        yield Goal(work, cost, least, "The least", at_most=1.5)


def _services(results: Results) -> Iterator[Goal]:
    ours, dask = (results.figure("service", key=f"{name} rate") for name in ("farhand", "dask"))
    yield Goal("Top-k service, 100 callers (requests/s)", ours, dask, "Dask", at_least=3)
    for key, work in ("stall", "longest stall of its loop"), ("busy", "most CPU time in one"):
        figure = results.figure("service", key=f"farhand {key}")
        yield Goal(f"Top-k service: {work} (ms)", figure, at_most=50)
    product = results.figure("sharing", key="product")
    for key, work in (
        ("trip", "slowest small op and read"),
        ("finished", "read of a finished value"),
    ):
        figure = results.figure("sharing", key=key)
        yield Goal(f"Flooded worker: {work} (ms)", figure, product, "One product", at_most=1)
    freed = results.figure("sharing", key="freed")
    yield Goal("Flooded worker: ending the flood frees its memory (ms)", freed, at_most=1000)
    yield Goal("A request with a session of its own (ms)", results.figure("sharing", key="session"))


def _agents(results: Results) -> Iterator[Goal]:
    for count, hold in (100, "10 s"), (1000, "a minute"):
        for key, work, bound in [
            ("evicted", f"evicted in {hold}", 0),
            ("barrier", "median barrier (s)", 1),
            ("slowest", "slowest barrier (s)", None),
            ("join", "all have joined (s)", None),
            ("settle", "all are back after a restart, overloaded (s)", None),
            ("evicted by a restart", "evicted meanwhile", 0),
            ("cpu", "idle coordinator (% of a core)", None),
            ("memory", "coordinator (MB)", None),
        ]:
            figure = results.figure("agents", key=f"{count} {key}")
            yield Goal(f"{count:,} agents: {work}", figure, at_most=bound)


TOPICS = {
    "array programs": (_one_worker, _mesh),
    "ops": (_ops, _training),
    "moves": (_moves, _collectives),
    "encryption": (_encryption,),
    "delays": (_delays,),
    "kernels": (_kernels,),
    "loops": (_loops,),
    "training": (_gpt, _transforms),
    "spilling and recovery": (_spilling, _recovery),
    "services": (_services,),
    "growing meshes": (_scaling,),
    "agents": (_agents,),
}
"""The groups of goals in each table."""
