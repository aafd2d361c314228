"""The SLURM_* variables of a script's job. They go by the job's present demand. docs/scripts.md lists them."""

from __future__ import annotations

import os

from gpuctl.protocol.units import MIB, commas
from gpuctl.runner.scripts.copy import is_for_bash

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuctl.protocol.replies import Grant, Message


def of_job(order: Message, script: Message, grant: Grant) -> dict[bytes, bytes]:
    host = os.uname().nodename.partition(".")[0]
    values: dict[str, object] = {
        "JOB_ID": order["job"],
        "JOBID": order["job"],
        "JOB_NAME": order["name"] or "",
        "JOB_UID": os.getuid(),
        "JOB_USER": order["user"],
        "JOB_PARTITION": "gpud",
        "CLUSTER_NAME": host,
        "SUBMIT_DIR": os.fsdecode(script["submit_folder"]),
        "SUBMIT_HOST": os.fsdecode(script["submit_host"]),
        "JOB_NODELIST": host,
        "NODELIST": host,
        "JOB_NUM_NODES": 1,
        "NNODES": 1,
        "NODEID": 0,
    }
    if grant["attempt"] > 1:
        values["RESTART_COUNT"] = grant["attempt"] - 1
    values |= _of_tasks(script) | _of_resources(order["demand"], script, grant["gpus"])
    if grant["task"] is not None:
        values |= {"ARRAY_JOB_ID": grant["sweep"], "ARRAY_TASK_ID": grant["task"], **_of_array(script["spans"])}
    variables = {f"SLURM_{name}": str(value) for name, value in values.items()} | {"SLURMD_NODENAME": host}
    return {name.encode(): os.fsencode(value) for name, value in variables.items()}


def _of_tasks(script: Message) -> dict[str, object]:
    """Libraries take those in `telling` for a cluster. bash has them from BASH_ENV, without handing them on."""
    tasks, text = script["tasks"], script["text"]
    values: dict[str, object] = {"TASKS_PER_NODE": tasks, "NTASKS_PER_NODE": tasks}
    telling = {"NTASKS": tasks, "NPROCS": tasks, "PROCID": 0, "LOCALID": 0}
    if not is_for_bash(text):
        words = set(bytes(byte if chr(byte).isalnum() or byte == ord("_") else ord(" ") for byte in text).split())
        values |= {name: value for name, value in telling.items() if b"SLURM_" + name.encode() in words}
    return values


def _of_resources(demand: Message, script: Message, gpus: list[int]) -> dict[str, object]:
    cpus = demand.get("cpus") or script["tasks"]
    values: dict[str, object] = {"CPUS_ON_NODE": cpus, "JOB_CPUS_PER_NODE": cpus}
    if demand.get("cpus"):
        values["CPUS_PER_TASK"] = max(1, cpus // script["tasks"])
    if gpus:
        values |= dict.fromkeys(("GPUS", "GPUS_ON_NODE", "GPUS_PER_NODE"), len(gpus))
        values |= {"JOB_GPUS": commas(gpus), "CPUS_PER_GPU": max(1, cpus // len(gpus))}
        if script["gpus_per_task"]:
            values["GPUS_PER_TASK"] = script["gpus_per_task"]
    if megabytes := (demand.get("ram") or 0) // MIB:
        values["MEM_PER_NODE"] = megabytes
        if script["memory_option"] == "mem-per-cpu":
            values["MEM_PER_CPU"] = megabytes // cpus
        elif script["memory_option"] == "mem-per-gpu" and gpus:
            values["MEM_PER_GPU"] = megabytes // len(gpus)
    return values


def _of_array(spans: list[list[int]]) -> dict[str, object]:
    """Of the sweep as it was submitted: a task that is retried, or on another host, has the same share of work."""
    ranges = [range(first, last + 1, step) for first, last, step in spans]
    return {
        "ARRAY_TASK_COUNT": sum(map(len, ranges)),
        "ARRAY_TASK_MIN": ranges[0][0],
        "ARRAY_TASK_MAX": ranges[-1][-1],
        "ARRAY_TASK_STEP": ranges[0].step if len(ranges) == 1 else 1,
    }
