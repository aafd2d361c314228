"""The options of `run` and `create`, in what Docker and Podman have in common."""

import os
from dataclasses import replace

from gpuctl.protocol.units import commas
from gpuctl.protocol.wire import Refusal
from gpuctl.runner.containers import gpus, words
from gpuctl.runner.containers.engine import Engine
from gpuctl.runner.containers.job import LABEL, Job
from gpuctl.runner.containers.words import Option

_BIN = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bin")


def refuse_escapes(options: list[Option]) -> None:
    for policy in words.values(options, "--restart"):
        if policy not in ("", "no", "never"):
            why = f"cannot start a container with --restart {policy}: it would come back after its job, with no lease"
            raise Refusal(why, "leave that out; `gpuctl submit --retries N` runs a job again")
    if any(words.values(options, "--cgroup-parent")):
        raise Refusal("cannot start a container with --cgroup-parent: it would leave its job", "leave that out")


def for_job(engine: Engine, job: Job, options: list[Option], *, can_give_gpus: bool, by_cdi: bool) -> list[Option]:
    """The options, with the job's GPUs, label and variables. A container that asks for no GPU gets the job's."""
    asks_for_gpus = any(map(_asks_for_gpus, options))
    if job.uuids and can_give_gpus and not asks_for_gpus:
        options = [Option("--gpus", "all"), *options]
    changed = [each for option in options for each in _with_own_gpus(engine, job, option, by_cdi)]

    variables = job.variables_beside([value.partition("=")[0] for value in words.values(options, "-e", "--env")])
    if not asks_for_gpus and not words.has(options, ["--gpus"]):
        variables[gpus.VARIABLE] = commas(job.uuids) or "void"  # CUDA's images say `all`
    ours = [Option("--env", f"{name}={value}") for name, value in variables.items()]
    if words.has(options, ["--env-file"]):  # --env would overrule the file
        ours = [option for option in ours if str(option.value).startswith(("GPUD_", gpus.VARIABLE))]
    return [Option("--label", f"{LABEL}={job.mark}"), *ours, *changed]


def _is_variable(option: Option) -> bool:
    return option.name in ("-e", "--env") and (option.value or "").partition("=")[0] == gpus.VARIABLE


def _asks_for_gpus(option: Option) -> bool:
    is_device = option.name == "--device" and "nvidia" in (option.value or "")
    return option.name == "--gpus" or is_device or _is_variable(option)


def _with_own_gpus(engine: Engine, job: Job, option: Option, by_cdi: bool) -> list[Option]:
    if option.value is None:
        return [option]
    if option.name == "--gpus":
        uuids, others = gpus.by_option(job, option.value)
        if by_cdi:
            return [Option("--device", gpus.CDI + uuid) for uuid in uuids]
        return [Option("--gpus", gpus.as_option(uuids, others))]
    if option.name == "--device":
        return [Option("--device", name) for name in gpus.as_cdi_names(job, option.value)]
    if _is_variable(option):
        _, equals, value = option.value.partition("=")
        wanted = value if equals else engine.get(gpus.VARIABLE) or "all"
        return [Option("--env", f"{gpus.VARIABLE}={gpus.as_variable(job, wanted)}")]
    if option.name in ("-v", "--volume", "--mount"):  # as in -v $(which docker):/usr/bin/docker
        stand_in = os.path.join(_BIN, engine.name, engine.name)
        return [replace(option, value=option.value.replace(stand_in, os.fsdecode(engine.path)))]
    return [option]
