"""How a caller names a job (`JobRef`), describes a new one (`JobRequest`), and is told of its start.

The first two are plain classes, because `gpuctl run` loads this module and `dataclasses` is slow to import.
"""

from __future__ import annotations

import os

from gpuctl.protocol.units import comma_list, forecast, shortened
from gpuctl.protocol.wire import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from gpuctl.protocol.replies import Job, Message, Waiting

    Spans = list[tuple[int, int, int]]  # for each range of a sweep: its first task, its last and the step

# The user's variables that a mail program or a web request may need.
_FOR_DELIVERY = (b"home", b"user", b"logname", b"tz", b"http_proxy", b"https_proxy", b"no_proxy", b"ssl_cert_file")
LAST = -1  # in place of an id: the caller's newest job, until `backends.resolved` has looked that up


class JobRef:
    """Job 12, task 3 of sweep 12 ("12.3"), or either on a target ("gpu2:12")."""

    def __init__(self, job: int, task: int | None = None, target: str | None = None) -> None:
        self.job = job
        self.task = task
        self.target = target

    @staticmethod
    def of(job: Job) -> JobRef:
        """The id that people know a job by: a task goes by its sweep and its number."""
        if job["sweep"]:
            return JobRef(job["sweep"], job["task"], job.get("target"))
        return JobRef(job["id"], None, job.get("target"))

    def __str__(self) -> str:
        text = "last" if self.job == LAST else str(self.job)
        if self.task is not None:
            text += f".{self.task}"
        return f"{self.target}:{text}" if self.target else text

    def fields(self) -> Message:
        """The job as a request to its own daemon names it."""
        return {"job": self.job, "task": self.task}


class JobRequest:
    """A new job. Each attribute with a default is the option of that name in options.py, converted."""

    gpus: tuple[int, int | None] | None = None  # the least, and the most of `-n 2-8`
    gpu_ids: Sequence[str] = ()
    type: Sequence[str] = ()
    gpu_mem: int | None = None
    share: bool = False
    max_util: int | None = None
    window: float | None = None
    cpus: int | None = None
    ram: int | None = None
    res: Sequence[tuple[str, int]] = ()
    priority: int = 0
    preemptible: bool = False
    suspendable: bool = False
    idle: float | None = None
    time: float | None = None
    signal: tuple[int, float] | None = None  # its number, and how long before the time limit
    grace: float | None = None
    max_wait: float | None = None
    name: str | None = None
    notify: Sequence[str] = ()
    mail: Sequence[str] = ()
    webhook: str | None = None

    chdir: str | None = None
    env: Sequence[tuple[bytes, bytes]] = ()
    on: str | None = None
    nodes: int | None = None
    slurm_arg: Sequence[str] = ()
    dry_run: bool = False
    pid: int | None = None

    output: str | None = None
    error: str | None = None
    overwrite: bool = False
    after: Sequence[JobRef] = ()
    after_any: Sequence[JobRef] = ()
    begin: float | None = None
    array: tuple[Spans, int | None] | None = None  # the tasks, and how many may run at once
    file: str | None = None
    script: bool = False
    param: Sequence[str] = ()
    params: str | None = None
    max_failures: int | None = None
    snapshot: bool = False
    hold: bool = False
    retries: int = 0
    no_restart: bool = False
    tty: bool = False
    all_or_nothing: bool = False
    wait: bool = False
    json: bool = False

    def __init__(self, command: list[bytes], environment: dict[bytes, bytes], options: dict[str, Any]) -> None:
        self.command = command
        self.environment = environment  # the caller's
        self.from_shell = True  # false for the API and the page, where no shell has set variables for this job
        self.form_lines: bytes | None = None  # the page's commands, in place of the content of `file`
        self.param_values: dict[str, list[str] | range] = {}  # the API's, beside those of `param`
        self.axes: list[Message] = []  # the grid as the wire has it, once `submitting.tasks` has read it
        self.script_content: Message = {}  # what the keeper needs of a script, once scripts/translation.py has read it
        vars(self).update(options)

    def copy(self) -> JobRequest:
        return JobRequest(self.command, self.environment, vars(self))

    @property
    def gpu_range(self) -> tuple[int, int | None]:
        """As `gpus`. Without -n, the job gets the GPUs of --gpu-ids, or else one."""
        return self.gpus or (len(self.gpu_ids) or 1, None)

    @property
    def spans(self) -> Spans | None:
        return self.array[0] if self.array else None

    @property
    def is_grid(self) -> bool:
        return bool(self.param or self.param_values) or self.params is not None

    @property
    def task_limit(self) -> int | None:
        return self.array[1] if self.array else None

    def environment_with_env(self) -> dict[bytes, bytes]:
        return self.environment | dict(self.env)

    def refuse_slurm_options(self) -> None:
        if self.nodes is not None or self.slurm_arg:
            option = "--slurm-arg" if self.nodes is None else "--nodes"
            hint = "name a Slurm cluster with --on, or leave it out"
            raise Refusal(f"cannot use {option} here: it is for Slurm", hint, "usage")

    def refuse_remote_options(self) -> None:
        """For a job on this machine."""
        self.refuse_slurm_options()
        if self.dry_run:
            raise Refusal("cannot use --dry-run here: it shows what --on would do", "name a target with --on", "usage")

    def demand(self) -> Message:
        """The `demand` of a request to a daemon. What is unset is left out, since encoding it would slow `run`."""
        least, most = self.gpu_range
        signal, signal_before = self.signal or (None, 0)
        demand = {
            "gpus": least,
            "gpus_max": most,
            "gpu_ids": self.gpu_ids,
            "types": self.type,
            "gpu_mem": self.gpu_mem,
            "time": self.time,
            "grace": self.grace,
            "signal": signal,
            "signal_before": signal_before,
            "res": [{"name": name, "count": count} for name, count in self.res],
            "priority": self.priority,
            "share": self.share,
            "max_util": self.max_util,
            "window": self.window,
            "cpus": self.cpus,
            "ram": self.ram,
            "preemptible": self.preemptible,
            "suspendable": self.suspendable or None,  # releases before 0.3.0 refuse the field, even if it is false
            "idle": self.idle,
        }
        return {name: value for name, value in demand.items() if value not in (None, (), [])}

    def occasions(self) -> Sequence[str]:
        """When the user is to be notified. An address with no --notify means at the end."""
        if not self.notify and (self.mail or self.webhook):
            return ["end"]
        return self.notify

    def addresses(self) -> tuple[Sequence[str], str | None]:
        """The mail addresses and the webhook to notify."""
        if self.notify and not (self.mail or self.webhook):
            return _from_variable("GPUD_MAIL", mail_addresses) or [], _from_variable("GPUD_WEBHOOK", webhook_url)
        return self.mail, self.webhook

    def fields(self, shown_command: list[bytes]) -> tuple[Message, Message]:
        """The fields that `ask` and `submit` share, and the part of the payload that says how to reach the user."""
        fields: Message = {"key": new_key(), "demand": self.demand(), "command": shortened(shown_command)}
        fields["name"] = self.name
        if not self.occasions():
            return fields, {}
        mail, webhook = self.addresses()
        channels = []
        if mail or not webhook:
            channels.append("mail")
        if webhook:
            channels.append("webhook")
        fields.update(notify=self.occasions(), channels=channels)
        environment = {name: value for name, value in os.environb.items() if name.lower() in _FOR_DELIVERY}
        return fields, {"contact": {"mail": mail, "webhook": webhook, "environment": environment}}


def new_key() -> str:
    """A request that is sent twice with one key makes one job."""
    return os.urandom(16).hex()


def require_same_host(earlier: Sequence[JobRef], target: str | None) -> None:
    """A job can follow only jobs of the machine that it goes to, since a daemon knows no others."""
    others = [ref.target for ref in earlier if ref.target not in (None, target)]
    if not others:
        return
    if target is None:
        where, hint = "here", f"submit it to the same host, with --on {others[0]}"
    else:
        where = f"on {target}"
        hint = "a job can follow only jobs of its own host; use `gpuctl wait ID && gpuctl submit`"
    raise Refusal(f"cannot wait {where} for a job on {others[0]}", hint, "usage")


def mail_addresses(text: str) -> list[str]:
    addresses = comma_list(text)
    for address in addresses:
        parts = address.split("@")
        plain = all(c.isalnum() or c in "@._+-'" for c in address) and address.isascii() and address[0] != "-"
        if not plain or len(parts) > 2 or not all(parts):
            raise Refusal(f"cannot send mail to {address!r}", "write an address such as me@example.org", "usage")
    return addresses


def webhook_url(text: str) -> str:
    url = text.strip()
    scheme, _, rest = url.partition("://")
    if scheme.lower() not in ("http", "https") or not rest or not (url.isascii() and url.isprintable()) or " " in url:
        raise Refusal("cannot use that address", "write one that begins with https:// or http://", "usage")
    return url


def _from_variable(variable: str, read: Callable[[str], Any]) -> Any:
    text = os.environ.get(variable)
    try:
        return read(text) if text else None
    except Refusal as error:
        raise Refusal(f"{variable}: {error.message}", error.hint, "usage") from None


def start_times(job: Job | Waiting) -> list[str]:
    """What can be said of when a waiting job starts. A guess follows the estimate if it is a minute or more earlier."""
    parts = forecast(job)
    estimate, guess = job["estimate"], job.get("guess")
    if estimate and guess and guess <= estimate - 60:
        without_estimate = job.copy()
        without_estimate["estimate"] = None
        return [parts[0], *forecast(without_estimate)]
    return parts
