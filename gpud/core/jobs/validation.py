"""Refuses a job whose options are out of range, or do not go together."""

from gpuctl.protocol import grids, templates
from gpuctl.protocol.units import MAX_MOMENT, MAX_TIME, format_time
from gpuctl.protocol.wire import Refusal
from gpud.core.state import sweeps
from gpud.core.state.model import MAX_NAME, Batch, Spec
from gpud.core.state.policy import Policy
from gpud.core.state.table import MAX_WINDOW

MAX_CHOICES = 256  # of --gpu-ids, --type or --res
MAX_DEPENDENCIES = 10_000
MAX_RETRIES = 1000
MAX_COMMAND = 1 << 17  # bytes; gpuctl shortens what it sends of a longer one, and still runs all of it
MAX_PATH = 4096
MAX_COMMIT = 64


def check(policy: Policy, spec: Spec) -> None:
    demand = spec.demand
    if min(demand.gpus, demand.gpu_mem or 0, demand.grace or 0, *demand.needs.values()) < 0:
        raise Refusal("cannot ask for a negative amount", "use 0 or more", "usage")
    if demand.time is not None and not 0 < demand.time <= MAX_TIME:
        raise Refusal("cannot set that time limit", "give a time above 0, or leave out --time", "usage")
    _check_demand(spec)
    if demand.signal is not None:
        _check_warning(spec)
    if spec.batch:
        _check_batch(spec.batch)
        _check_filled_command(spec)
    if len(spec.name or "") > MAX_NAME:
        raise Refusal("cannot use so long a name", f"keep --name to {MAX_NAME} characters", "usage")
    if max(len(demand.gpu_ids), len(demand.types)) > MAX_CHOICES:
        raise Refusal("cannot choose among so many", f"name at most {MAX_CHOICES} GPUs or types", "usage")
    if demand.grace is not None and demand.grace > policy.max_grace:
        cap = format_time(policy.max_grace)
        raise Refusal(
            f"cannot allow a grace period of {format_time(demand.grace)}: the cap here is {cap}",
            f"use --grace {cap}, or ask an admin to raise max_grace",
        )


def _check_demand(spec: Spec) -> None:
    demand = spec.demand
    if demand.gpus_max is not None and (demand.gpu_ids or not 0 < demand.gpus <= demand.gpus_max):
        raise Refusal("cannot use that range of GPUs", "write one such as -n 2-8, without --gpu-ids", "usage")
    if not 0 <= (demand.max_util or 0) <= 100:
        raise Refusal(f"cannot use --max-util {demand.max_util}", "give a percentage, up to 100", "usage")
    if not 0 <= (demand.window or 0) <= MAX_WINDOW:
        raise Refusal("cannot look back so far", f"keep --window to {format_time(MAX_WINDOW)}", "usage")
    if demand.preemptible and not spec.is_contained:
        raise Refusal("cannot make a script's lease preemptible: gpud never signals it", "use `gpuctl run`", "usage")
    if demand.idle is not None and not 0 < demand.idle <= MAX_TIME:
        raise Refusal("cannot set that idle limit", "give a time above 0, or leave out --idle", "usage")
    if demand.idle and not spec.is_contained:
        raise Refusal("cannot give a script's lease an idle limit: gpud never signals it", "use `gpuctl run`", "usage")
    if demand.suspendable and (why := why_never_suspended(spec)):
        raise Refusal(f"cannot make it suspendable: {why}", "leave out --suspendable", "usage")
    names = {need.name for need in demand.res if not need.name.startswith("-")}
    if len(names) < len(demand.res) or len(names) > MAX_CHOICES:
        raise Refusal("cannot use that --res", "name each resource once, as in --res licence=2", "usage")


def why_never_suspended(spec: Spec) -> str | None:
    """By what it asks for. A job for `-n 1-4` may get one GPU, but nobody can count on that."""
    demand = spec.demand
    if not spec.is_contained:
        return "it is a script's lease, whose processes gpud leaves alone"
    if demand.share:
        return "it shares its GPU"
    if (demand.gpus_max or demand.gpus) != 1:
        return "only a job for exactly one GPU can be suspended"
    return None


def _check_warning(spec: Spec) -> None:
    demand = spec.demand
    if not spec.is_contained:
        raise Refusal("cannot signal a script's lease", "leave out --signal, or use `gpuctl run`", "usage")
    if not 0 < (demand.signal or 0) <= 64:
        raise Refusal(f"cannot send signal {demand.signal}", "name one such as USR1", "usage")
    if not 0 <= demand.signal_before < (demand.time or 0):
        why = f"that is only {format_time(demand.time)}" if demand.time else "there is none"
        raise Refusal(
            f"cannot send a warning {format_time(demand.signal_before)} before the time limit: {why}",
            "give a longer --time, as in --time 2h --signal USR1@10m",
            "usage",
        )


def _check_batch(batch: Batch) -> None:
    if batch.sweep:
        sweeps.check(batch.sweep)
    if not 0 <= batch.retries <= MAX_RETRIES:
        raise Refusal("cannot retry so often", f"keep --retries to {MAX_RETRIES}", "usage")
    if not 0 <= (batch.begin or 0) <= MAX_MOMENT:
        raise Refusal("cannot begin at that time", "give one such as --begin 'tomorrow 09:00'", "usage")
    check_dependencies(len(batch.after) + len(batch.after_any))
    paths = [batch.error_log, batch.snapshot, batch.log if batch.fills_logs else None]
    if any(path is not None and (len(path) > MAX_PATH or not path.startswith(b"/")) for path in paths):
        hint = f"give a whole path of at most {MAX_PATH} bytes"
        raise Refusal("cannot use the path of its log or its snapshot", hint, "usage")
    if len(batch.commit or "") > MAX_COMMIT:
        raise Refusal("cannot record so long a commit", "see the protocol", "usage")
    if batch.hold and batch.whole:
        raise Refusal("cannot both hold it and start it now", "leave out --hold or --all-or-nothing", "usage")


def _check_filled_command(spec: Spec) -> None:
    if not (spec.batch and spec.batch.sweep and spec.batch.sweep.axes):
        return
    longest = templates.of_task(None, grids.longest_values(spec.batch.sweep.axes))
    added = sum(len(longest.get(name, b"")) for word in spec.command for name in templates.names_in(word))
    if added > MAX_COMMAND:
        hint = "put long texts in files, and give their names"
        raise Refusal("cannot use the grid: its values would make the command too long", hint, "usage")


def check_dependencies(number: int) -> None:
    if number > MAX_DEPENDENCIES:
        raise Refusal(f"cannot wait for over {MAX_DEPENDENCIES} jobs", "make them one sweep", "usage")
