"""The options of `run` and `create`, in what Docker and Podman have in common."""

import os
from dataclasses import replace
from pathlib import Path

from gpuctl.protocol.units import commas, is_whole
from gpuctl.protocol.wire import Refusal
from gpuctl.runner.containers import gpus, words
from gpuctl.runner.containers.engine import Engine, warn
from gpuctl.runner.containers.image import VARIABLES_LABEL, Image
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


def warn_of_mistakes(job: Job, options: list[Option]) -> None:
    is_interactive = words.has(options, ["-i", "--interactive"]) and words.has(options, ["-t", "--tty"])
    if is_interactive and not words.has(options, ["-d", "--detach"]) and not os.isatty(0):
        warn("-it needs a terminal, and this command has none", "leave it out, or use `gpuctl submit --tty`")
    for entry in words.values(options, "-e", "--env"):
        name, _, value = entry.partition("=")
        numbers = [int(word) for word in value.split(",") if is_whole(word)]
        if name == "CUDA_VISIBLE_DEVICES" and numbers and max(numbers) >= len(job.uuids):
            text = f"{entry} names a GPU that the container lacks: CUDA counts the job's GPUs from 0 there"
            warn(text, "leave that variable out")


def for_job(
    engine: Engine, job: Job, options: list[Option], image: Image, *, can_give_gpus: bool, by_cdi: bool
) -> list[Option]:
    """The options, with the job's GPUs, label and variables. A container that asks for no GPU gets the job's."""
    asks_for_gpus = any(map(_asks_for_gpus, options))
    if job.uuids and can_give_gpus and not asks_for_gpus:
        options = [Option("--gpus", "all"), *options]
    changed = [each for option in options for each in _with_own_gpus(engine, job, option, by_cdi)]

    typed = _typed_variables(options)
    from_image = {name for name in image.own_variables if not name.startswith("GPUD_")}
    variables = job.variables_beside(typed | from_image)
    if not asks_for_gpus and not words.has(options, ["--gpus"]):
        variables[gpus.VARIABLE] = commas(job.uuids) or "void"  # CUDA's images say `all`
    ours = [Option("--env", f"{name}={value}") for name, value in variables.items()]
    # A name alone takes the engine's value, and unsets the image's if the engine has none.
    ours += [Option("--env", name) for name in sorted(image.old_variables - variables.keys() - typed)]
    labels = [f"{LABEL}={job.mark}", f"{VARIABLES_LABEL}={' '.join(sorted(variables.keys() - {gpus.VARIABLE}))}"]
    return [*(Option("--label", label) for label in labels), *ours, *changed]


def _typed_variables(options: list[Option]) -> set[str]:
    """The names that --env and --env-file give. A file that is a pipe is left for the engine to read."""
    entries = words.values(options, "-e", "--env")
    for path in words.values(options, "--env-file"):
        if os.path.isfile(path) and os.access(path, os.R_OK):
            entries += Path(path).read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return {entry.strip().partition("=")[0] for entry in entries}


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
