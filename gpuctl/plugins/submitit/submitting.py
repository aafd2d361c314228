"""Turns submitit's calls into one gpud job, or into one sweep if there are several."""

import atexit
import dataclasses
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from submitit.core.utils import DelayedSubmission, JobPaths

from gpuctl import api, keywords, terminal
from gpuctl.client.daemons import LocalBackend
from gpuctl.errors import Refused, translated
from gpuctl.executor.guard import cancel_jobs_in
from gpuctl.plugins.submitit import orders
from gpuctl.plugins.submitit.environment import GpudJobEnvironment
from gpuctl.plugins.submitit.jobs import GpudJob
from gpuctl.protocol.units import GIB, count, format_size
from gpuctl.protocol.wire import Refusal

SIGNAL_DELAY = 90  # submitit's default on Slurm
_NOT_KEYWORDS = {
    *("timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node"),
    *("array_parallelism", "setup", "signal_delay_s", "stderr_to_stdout", "cancel_on_interrupt"),
}

_ended_by_ctrl_c: set[str] = set()  # the orders' folders
os.register_at_fork(after_in_child=_ended_by_ctrl_c.clear)


def submit(executor: Any, calls: list[DelayedSubmission]) -> list[GpudJob]:
    order = _order(executor)
    parent = JobPaths.get_first_id_independent_folder(order.folder)
    parent.mkdir(parents=True, exist_ok=True)
    own_folder = Path(tempfile.mkdtemp(prefix=".gpud-", dir=parent))
    if executor.parameters.get("cancel_on_interrupt", True):
        _ended_by_ctrl_c.add(str(own_folder))
    try:
        _dump(calls, own_folder, executor, minutes=order.keywords.get("time", 0) / 60)
        ids = _queue(order, own_folder, len(calls), executor.parameters.get("array_parallelism"))
    except BaseException:
        shutil.rmtree(own_folder, ignore_errors=True)  # a job that was queued all the same then does nothing
        raise
    return [GpudJob(order.folder, id, range(order.tasks_per_node)) for id in ids]


def _queue(order: orders.Order, own_folder: Path, size: int, parallelism: int | None) -> list[str]:
    """Returns submitit's id for each call."""
    command = orders.command(own_folder / "order")
    if size == 1:
        job = api.submit(command, **order.keywords | order.logs("{job}"))
        ids = [str(job.id)]
    else:
        array = f"0-{size - 1}" if parallelism is None else f"0-{size - 1}%{parallelism}"
        job = api.submit(command, array=array, **order.keywords | order.logs("{sweep}_{task}"))
        ids = [f"{job.id}_{task}" for task in range(size)]
    for number, id in enumerate(ids):
        order.paths(id).move_temporary_file(own_folder / str(number), "submitted_pickle")
        # A daemon with another state may have given out this id before.
        orders.forget_present_job(order.paths(id))
        for rank in range(order.tasks_per_node):
            order.paths(id, rank).result_pickle.unlink(missing_ok=True)
    dataclasses.replace(order, job=job.id).write(own_folder / "order")  # the jobs wait for this
    return ids


def _order(executor: Any) -> orders.Order:
    given = {name: value for name, value in executor.parameters.items() if value is not None}
    with translated():
        tasks = keywords.whole(given.get("tasks_per_node", 1), least=1)
        demand = _demand(given, tasks)
    return orders.Order(
        job=0,
        folder=executor.folder,
        python=shlex.split(executor.python) if executor.python else [sys.executable],
        tasks_per_node=tasks,
        cpus_per_task=given.get("cpus_per_task"),
        setup=keywords.as_list(given.get("setup", [])),
        stderr_to_stdout=given.get("stderr_to_stdout", False),
        keywords=demand,
    )


def _demand(given: dict[str, Any], tasks: int) -> dict[str, Any]:
    demand = {"name": "submitit"} | {name: value for name, value in given.items() if name not in _NOT_KEYWORDS}
    if "gpus_per_node" in given:
        demand["gpus"] = given["gpus_per_node"]
    if given.get("cpus_per_task"):
        demand["cpus"] = keywords.whole(given["cpus_per_task"]) * tasks
    if given.get("mem_gb"):
        demand["ram"] = round(given["mem_gb"] * GIB)
    if "time" not in given and given.get("timeout_min"):
        demand["time"] = given["timeout_min"] * 60
    if "time" in demand:
        limit = demand["time"] = keywords.seconds(demand["time"])
        delay = given.get("signal_delay_s", min(SIGNAL_DELAY, limit / 2))
        demand["signal"] = f"{GpudJobEnvironment.USR_SIG}@{keywords.seconds(delay):.3f}s"
    return demand


def _dump(calls: list[DelayedSubmission], folder: Path, executor: Any, minutes: float) -> None:
    size = 0
    for number, call in enumerate(calls):
        call.set_timeout(round(minutes), executor.max_num_timeout)
        call.dump(folder / str(number))
        size += (folder / str(number)).stat().st_size
        if size > executor.max_pickle_size_gb * GIB:
            why = f"the pickles come to over {format_size(round(executor.max_pickle_size_gb * GIB))}"
            hint = "have the function load its data itself, or raise gpud_max_pickle_size_gb"
            raise Refused(f"cannot submit {count(len(calls), 'call')}: {why}", hint)


@atexit.register
def _cancel_after_ctrl_c() -> None:
    """submitit's jobs outlive a program that ends in any other way. At a prompt, Ctrl-C ends only one statement."""
    is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")
    if not (is_interrupted and _ended_by_ctrl_c):
        return
    try:
        if cancelled := cancel_jobs_in(LocalBackend(), _ended_by_ctrl_c):
            terminal.say(f"cancelled {count(len(cancelled), 'job')}")
    except Refusal as refusal:
        terminal.complain(Refusal(refusal.message, "the jobs go on; end them with `gpuctl cancel`"))
