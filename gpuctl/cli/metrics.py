"""`metrics`: the daemon's figures in Prometheus's text format. docs/monitoring.md lists them."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuctl import terminal
from gpuctl.client.daemons import LocalBackend
from gpuctl.client.options import port_number
from gpuctl.protocol.replies import Gpu, Job, Listing, Stats, SuspendRules, WaitingOfUser
from gpuctl.protocol.wire import Refusal
from gpuctl.views.listing import gpu_label
from gpuctl.views.text import step

GPU_STATES = ("free", "leased", "shared", "reserved", "busy", "stuck", "drained", "faulty")
REPLY_SECONDS = 4.0  # twice this is within a scrape's default time-out

Series = Iterable[tuple[Sequence[str], float | None]]


def _family(name: str, help: str, labels: Sequence[str], series: Series) -> Metric:
    """A value that is unknown is left out, and not given as zero."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"gpud_{name}", help, labels=labels)
    for values, number in series:
        if number is not None:
            family.add_metric(values, number)
    return family


def _flag(name: str, help: str, value: object) -> Metric:
    return _family(name, help, (), [((), bool(value))])


def _of_gpus(gpus: list[Gpu]) -> Iterator[Metric]:
    def labels(gpu: Gpu) -> list[str]:
        return [gpu_label(gpu), gpu["uuid"] or "", gpu["name"]]

    leasable = [gpu for gpu in gpus if not gpu["sliced"]]
    names, states = ("gpu", "uuid", "model"), Counter(gpu["state"] for gpu in leasable)
    yield _family("gpus", "GPUs in each state.", ["state"], (([state], states[state]) for state in GPU_STATES))
    each_state = (([*labels(gpu), state], gpu["state"] == state) for gpu in leasable for state in GPU_STATES)
    yield _family("gpu_state", "1 for the state that the GPU is in.", [*names, "state"], each_state)
    use = ((labels(gpu), gpu["utilization"] and gpu["utilization"] / 100) for gpu in gpus)
    yield _family("gpu_utilization_ratio", "The GPU's use, from 0 to 1.", names, use)
    used = ((labels(gpu), gpu["memory_used"]) for gpu in gpus)
    yield _family("gpu_memory_used_bytes", "GPU memory in use.", names, used)
    total = ((labels(gpu), gpu["memory_total"]) for gpu in gpus)
    yield _family("gpu_memory_size_bytes", "All of the GPU's memory.", names, total)


def _of_users(jobs: list[Job], waiting: dict[str, WaitingOfUser]) -> Iterator[Metric]:
    started = [job for job in jobs if job["started"] and not job["tasks"]]
    leases = [job for job in started if step(job) != "suspended"]
    suspended = [job for job in started if step(job) == "suspended"]
    users = sorted({job["user"] for job in started} | waiting.keys())

    def summed(name: str, help: str, weights: Iterable[tuple[str, int]]) -> Metric:
        sums = dict.fromkeys(users, 0)
        for user, weight in weights:
            sums[user] += weight
        return _family(name, help, ["user"], (([user], number) for user, number in sums.items()))

    idle = [job for job in leases if job["idle"]]
    yield summed("leases", "Running jobs that are not suspended.", ((job["user"], 1) for job in leases))
    yield summed("leased_gpus", "GPUs that running jobs hold.", ((job["user"], len(job["gpus"])) for job in leases))
    yield summed("idle_leases", "Running jobs that have been warned as idle.", ((job["user"], 1) for job in idle))
    yield summed("idle_gpus", "GPUs that idle jobs hold.", ((job["user"], len(job["gpus"])) for job in idle))
    yield summed("suspended_jobs", "Jobs whose GPU state is in RAM.", ((job["user"], 1) for job in suspended))
    yield summed("waiting_jobs", "Jobs and tasks that wait.", ((user, own["jobs"]) for user, own in waiting.items()))
    longest = (([user], own["longest"]) for user, own in waiting.items())
    yield _family("longest_wait_seconds", "The age of the oldest job in line.", ["user"], longest)


def _of_daemon(listing: Listing, stats: Stats) -> Iterator[Metric]:
    yield _flag("grants_paused", "1 while the driver or the disk stops all grants.", stats["paused"])
    yield _flag("enforcement_lapsed", "1 while the fence or the lock is asked for, and is off.", listing["lapses"])
    yield _flag("history_failing", "1 while the history or snapshots cannot be used.", stats.get("history_problem"))
    length = sum(own["jobs"] for own in stats["waiting"].values())
    yield _family("queue_length", "Jobs and tasks that wait.", (), [((), length)])
    waits = stats["waits"]
    buckets = list(zip([*map(str, map(float, waits["bounds"])), "+Inf"], waits["counts"], strict=True))
    yield HistogramMetricFamily(
        "gpud_wait_seconds", "From submission to first start.", buckets=buckets, sum_value=waits["sum"]
    )
    for name, help, label, counts in (
        ("jobs_ended_total", "Jobs and tasks that have ended.", "state", stats["ended"]),
        ("gpu_troubles_total", "Times that a GPU got into trouble.", "kind", stats["troubles"]),
        ("suspensions_total", "Times that a job was suspended.", "cause", stats.get("suspensions", {})),
        ("suspend_failures_total", "Suspends and resumes that failed.", "step", stats.get("suspend_failures", {})),
    ):
        yield _family(name, help, [label], (([key], number) for key, number in counts.items()))


def _of_suspending(rules: SuspendRules | None) -> Iterator[Metric]:
    can_suspend = rules and rules["jobs"] != "none" and not rules["problem"]
    yield _flag("can_suspend", "1 while gpud may suspend jobs by itself.", can_suspend)
    if rules:
        yield _family("suspended_ram_bytes", "RAM that suspended jobs take.", (), [((), rules["ram_used"])])
        yield _family("suspended_ram_limit_bytes", "The most that they may take.", (), [((), rules["ram"])])


class _Gpud(Collector):
    def __init__(self) -> None:
        self.refusal: Refusal | None = None

    def collect(self) -> Iterator[Metric]:
        self.refusal = None
        try:
            backend = LocalBackend(patience=0, timeout=REPLY_SECONDS)
            stats, listing = backend.stats(), backend.ls(limit=0, fresh=False)
        except Refusal as refusal:
            self.refusal = refusal
        else:
            yield from _of_gpus(listing["gpus"])
            yield from _of_users(listing["jobs"], stats["waiting"])
            yield from _of_daemon(listing, stats)
            yield from _of_suspending(listing.get("suspend"))
        yield _flag("up", "1 if the daemon answered.", self.refusal is None)


def _address(text: str) -> tuple[str, int]:
    host, colon, port = text.strip().rpartition(":")
    default = "0.0.0.0" if colon else "127.0.0.1"
    return host.strip("[]") or default, port_number(port, "--listen")


def show(listen: str | None) -> None:
    registry, source = CollectorRegistry(auto_describe=False), _Gpud()
    registry.register(source)
    if listen is None:
        terminal.emit(generate_latest(registry))
        if source.refusal:
            raise source.refusal
        return
    host, port = _address(listen)
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or "that is no host name"
        raise Refusal(f"cannot listen on {listen}: {why}", "give a free port, as in --listen 18935") from None
    in_url = f"[{host}]" if ":" in host else host
    terminal.say(f"serving metrics at http://{in_url}:{server.server_port}/metrics")
    threading.Event().wait()
