"""Slurm's nodes and their GPUs, as sinfo reports them. Slurm does not report a GPU's memory or use."""

import re
from dataclasses import dataclass

from gpuctl.protocol.replies import Gpu
from gpuctl.remote.slurm import tables
from gpuctl.remote.slurm.shell import Shell
from gpuctl.remote.slurm.tables import Row

_COLUMNS = ["NodeList", "Gres", "GresUsed", "StateLong", "Reason"]
# "gpu:2", "gpu:a100:2(S:0-1)" or "gpu:(null):1(IDX:0)".
_GRES = re.compile(r"gpu(?::(?P<model>.+?))??(?::no_consume)?:(?P<count>\d+)(?:\((?:IDX:(?P<indices>.*)|.*)\))?")
# What a GPU that no job holds is called, by the state of its node.
_STATES = {
    word: state
    for state, words in {
        "free": "idle mixed allocated completing planned power_down powered_down powering_up",
        "drained": "drained draining maint reserved blocked perfctrs future cloud powering_down "
        "reboot reboot_requested reboot_issued",
        "faulty": "down fail failing inval",
    }.items()
    for word in words.split()
}
# The mark that may follow a state: its meaning, and what it makes of a free GPU. Slurm still starts jobs on a node
# that is only to reboot or power down, and powers one up for a job.
_MARKS = {
    "*": ("not responding", "faulty"),
    "$": ("in maintenance", "drained"),
    "^": ("rebooting", "drained"),
    "%": ("powering down", "drained"),
    "@": ("to reboot when idle", "free"),
    "!": ("to power down when idle", "free"),
    "~": ("powered down", "free"),
    "#": ("powering up", "free"),
    "-": ("planned for a waiting job", "free"),
    "+": ("a job is ending", "free"),
}


@dataclass(frozen=True)
class Group:
    """The GPUs of one model on one node."""

    node: str
    model: str
    indices: range
    leased: set[int]
    state: str  # of those that are not leased
    description: str


def _gpus(text: str) -> list[re.Match[str]]:
    found = []
    for item in re.split(r",(?![^(]*\))", text):  # a comma in brackets is part of its item
        if item.startswith("gpu:"):
            if not (parts := _GRES.fullmatch(item)):
                raise ValueError(f"{item!r} is not a number of GPUs")
            found.append(parts)
    return found


def _model(parts: re.Match[str]) -> str:
    return "GPU" if parts["model"] in (None, "(null)") else parts["model"]


def _condition(text: str, why: str) -> tuple[str, str]:
    """The state of the node's unleased GPUs, and its description for people."""
    word = text.rstrip("".join(_MARKS))
    state = _STATES.get(word, "unknown")
    remarks = ["a state that gpuctl does not know"] if state == "unknown" and word != "unknown" else []
    for mark in text[len(word) :]:
        meaning, effect = _MARKS[mark]
        remarks.append(meaning)
        if state == "free" or mark == "^":  # Slurm calls a node down while it reboots
            state = effect
    description = f"{text} ({', '.join(remarks)})" if remarks else text
    return state, description if why in ("none", "") else f"{description}: {why}"


def _groups(row: Row) -> list[Group]:
    state, description = _condition(row["StateLong"], row["Reason"])
    in_use = {_model(parts): parts for parts in _gpus(row["GresUsed"])}
    totals: dict[str, int] = {}
    for parts in _gpus(row["Gres"]):  # a model is listed once for each socket on some nodes
        totals[_model(parts)] = totals.get(_model(parts), 0) + int(parts["count"])
    groups, first = [], 0
    for model, total in totals.items():
        indices, leased = range(first, first + total), set[int]()
        first += total
        if used := in_use.get(model):
            leased = {index for span in tables.numbers(used["indices"] or "") for index in span if index in indices}
            if len(leased) != int(used["count"]):  # Slurm does not always say which they are
                leased = set(indices[: int(used["count"])])
        groups.append(Group(row["NodeList"], model, indices, leased, state, description))
    return groups


def groups(shell: Shell) -> list[Group]:
    command = ["sinfo", "--Node"]
    if shell.target.partition:
        command.append(f"--partition={shell.target.partition}")
    rows = tables.read(shell, command, _COLUMNS, _groups)
    # A node is listed once for each of its partitions.
    return list({(group.node, group.model): group for row in rows for group in row}.values())


def table_row(group: Group) -> list[str]:
    free = len(group.indices) - len(group.leased) if group.state == "free" else 0
    return [group.node, group.model, f"{free}/{len(group.indices)}", group.description]


def gpus(group: Group, target: str) -> list[Gpu]:
    """The group's GPUs, in the shape that a daemon gives."""
    return [
        {
            "slice": None,
            "uuid": None,
            "memory_total": None,
            "memory_used": None,
            "utilization": None,
            "host": group.node,
            "index": index,
            "name": group.model,
            "simulated": False,
            "sliced": False,
            "state": "leased" if index in group.leased else group.state,
            "reason": None if group.state == "free" else group.description,
            "jobs": [],
            "users": [],
            "suspended": [],
            "processes": [],
            "target": target,
        }
        for index in group.indices
    ]
