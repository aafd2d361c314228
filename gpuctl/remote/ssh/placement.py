"""Chooses the host for a job, and spreads a sweep over several. A single host is a pool of one."""

import heapq
from dataclasses import dataclass, replace

from gpuctl.client import connection, daemons
from gpuctl.client.batch import submitting
from gpuctl.client.job_request import JobRef, JobRequest, new_key, require_same_host
from gpuctl.client.notes import Note, OnNote
from gpuctl.protocol import replies, sweep_rules
from gpuctl.protocol.units import commas
from gpuctl.protocol.wire import Refusal
from gpuctl.remote import arrays
from gpuctl.remote.parallel import at_once
from gpuctl.remote.ssh import orders
from gpuctl.remote.ssh.hosts import Host


@dataclass(frozen=True)
class Candidate:
    """A host that could run the job."""

    host: Host
    now: int  # how many such jobs it would start at once
    slots: int  # how many it can run at a time; 0 while its GPUs are out of service
    waiting: int


@dataclass(frozen=True)
class Part:
    """One host's part of a sweep. It has no tasks for a job that is no sweep."""

    tasks: list[range]
    limit: int | None


def survey(hosts: list[Host], verb: str, request: JobRequest, on_note: OnNote) -> list[Candidate]:
    """The hosts that could ever run the job, in the pool's order."""

    def fit(host: Host) -> replies.Fit:
        try:
            reply: replies.Fit = host.ask("fit", orders.order(host.target, verb, request))
        except Refusal as refusal:
            raise daemons.if_too_old_for_demand(refusal, host.name) from None
        return reply

    outcome = at_once(hosts, fit)
    outcome.require_any()
    for refusal in outcome.refusals.values():
        if refusal.kind != "impossible":  # that a host lacks such GPUs is not worth a message
            on_note(Note(f"left out: {refusal.message}"))
    by_daemon: dict[str, Candidate] = {}  # two names may lead to one daemon
    for host, answer in outcome.answers.items():
        by_daemon.setdefault(answer["daemon"], Candidate(host, answer["now"], answer["slots"], answer["waiting"]))
    return list(by_daemon.values())


def shares(candidates: list[Candidate], tasks: int) -> list[int]:
    """How many tasks each host gets.

    Room that is free now is filled first, evenly. The rest go where the queue is shortest for the host's size.
    """
    given = [0] * len(candidates)

    def rank(n: int) -> tuple[bool, bool, float, int]:
        """The host with the lowest gets the next task."""
        candidate = candidates[n]
        is_full = given[n] >= candidate.now
        load = candidate.waiting + given[n] - candidate.now if is_full else given[n]
        return is_full, candidate.slots == 0, load / max(1, candidate.slots), n

    heap = sorted(map(rank, range(len(candidates))))
    for _ in range(tasks):
        best = heap[0][-1]
        given[best] += 1
        heapq.heapreplace(heap, rank(best))
    return given


def choose(candidates: list[Candidate]) -> Candidate:
    return candidates[shares(candidates, 1).index(1)]


def _slice(tasks: list[range], skip: int, number: int) -> list[range]:
    """`number` tasks, after the first `skip`."""
    parts = []
    for span in tasks:
        parts.append(span[skip : skip + number])
        skip, number = max(0, skip - len(span)), number - len(parts[-1])
    return [part for part in parts if part]


def spread(candidates: list[Candidate], tasks: list[range], limit: int | None) -> dict[Host, Part]:
    """A limit on tasks at a time is divided too, so that it holds for the whole sweep."""
    total = sum(map(len, tasks))
    limits: list[int | None] = [limit] * len(candidates)
    if limit and limit < total:
        pairs = [(each, most) for each, most in zip(candidates, shares(candidates, limit), strict=True) if most]
        candidates = [replace(each, now=min(each.now, most), slots=min(each.slots, most)) for each, most in pairs]
        limits = [most for _, most in pairs]
    parts, done = {}, 0
    for candidate, number, most in zip(candidates, shares(candidates, total), limits, strict=True):
        if number:
            parts[candidate.host] = Part(_slice(tasks, done, number), most)
        done += number
    return parts


def _plan(hosts: list[Host], request: JobRequest, on_note: OnNote) -> tuple[bytes | None, dict[Host, Part]]:
    """The packed lines of a --file, and what each host is to run."""
    request.refuse_slurm_options()
    lines, spans = submitting.tasks(request, on_note)
    tasks = arrays.ranges(spans, request.task_limit)
    if request.after or request.after_any:
        hosts = [_host_of([*request.after, *request.after_any], hosts)]
    candidates = survey(hosts, "submit", request, on_note)
    total, room = sum(map(len, tasks)) or 1, sum(candidate.now for candidate in candidates)
    if request.all_or_nothing and room < total:
        raise sweep_rules.no_room(total, room)
    if not tasks:
        return lines, {choose(candidates).host: Part([], None)}
    if request.max_wait == 0 and len(candidates) > 1:
        candidates = [candidate for candidate in candidates if candidate.now]
        if not candidates:
            raise Refusal("cannot start the sweep now: no host has room", "allow a longer --max-wait", "max-wait")
    return lines, spread(candidates, tasks, request.task_limit)


def _host_of(earlier: list[JobRef], hosts: list[Host]) -> Host:
    """A daemon knows only its own jobs, so a job goes to the host of those that it follows."""
    named = {ref.target for ref in earlier}
    if None in named and len(hosts) > 1:
        raise Refusal("cannot tell on which host that job is", "write its id as HOST:ID", "usage")
    host = next((host for host in hosts if host.name in named), hosts[0])
    require_same_host(earlier, host.name)
    return host


def dry_run(hosts: list[Host], request: JobRequest, on_note: OnNote) -> str:
    _, parts = _plan(hosts, request, on_note)
    lines = [f"{host.name} {arrays.as_text(part.tasks, part.limit)}".strip() for host, part in parts.items()]
    return "\n".join(lines) + "\n"


def submit(hosts: list[Host], request: JobRequest, on_note: OnNote) -> list[JobRef]:
    """The job's id on each host that gets a part of it."""
    lines, parts = _plan(hosts, request, on_note)
    keys = {host: new_key() for host in parts}
    is_spread = len(parts) > 1

    def submit_part(host: Host) -> JobRef:
        own, part = request.copy(), parts[host]
        if part.tasks:
            own.array = [(span[0], span[-1], span.step) for span in part.tasks], part.limit
        fields = orders.order(host.target, "submit", own) | {"lines": lines, "key": keys[host]}
        if request.axes:
            fields["axes"] = request.axes
        try:
            standing = host.insist("submit", fields | {"provisional": is_spread})
        except connection.Unanswered as away:
            if is_spread:
                raise  # the part is never confirmed, so it cannot run
            raise daemons.maybe_queued(away, host.name) from None
        except Refusal as refusal:
            raise daemons.if_too_old_for_demand(refusal, host.name) from None
        return daemons.accepted(standing, host.name, on_note)

    outcome = at_once(list(parts), submit_part)
    if not is_spread:
        outcome.require_all()
    elif outcome.refusals:
        _cancel(outcome.answers)
        first = next(iter(outcome.refusals.values()))
        raise Refusal(first.message, f"nothing was started; {first.hint}", first.code)
    else:
        _confirm(outcome.answers, keys)
    return list(outcome.answers.values())


def _confirm(refs: dict[Host, JobRef], keys: dict[Host, str]) -> None:
    """Let the parts start, since every host has its own. A part that is never confirmed is dropped by its daemon."""

    def confirm(host: Host) -> None:
        host.insist("call", {"verb": "confirm", "fields": {"job": refs[host].job, "key": keys[host]}})

    refusals = list(at_once(list(refs), confirm).refusals.values())
    if not refusals:
        return
    result = "the sweep was cancelled as it began"
    if left := commas(_cancel(refs)):
        result += f", but {left} may run: `gpuctl cancel {left}` ends it"
    raise Refusal(refusals[0].message, f"{result}; {refusals[0].hint}", refusals[0].code)


def _cancel(refs: dict[Host, JobRef]) -> list[JobRef]:
    """Returns the parts that could not be cancelled."""

    def cancel(host: Host) -> None:
        host.ask("call", {"verb": "cancel", "fields": {"job": refs[host].job, "force": True}})

    return [refs[host] for host in at_once(list(refs), cancel).refusals]
