"""Works out the GPUs, processors and memory that a script's #SBATCH lines come to on one node."""

import re
from dataclasses import dataclass
from typing import Any

from gpuctl.client.scripts import slurm_values
from gpuctl.client.scripts.sbatch_lines import SbatchLines
from gpuctl.client.scripts.slurm_values import positive, typed_count

_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
_PARTS_OF_GPUS = ("shard", "mps")
_IMPLY_A_GPU = ("type", "gpu_mem", "share", "max_util", "suspendable", "idle")
_ONE_NODE = "a job runs on one machine"


@dataclass
class Layout:
    """How the job is divided, which its variables and `srun` need to know."""

    tasks: int = 1
    gpus_per_task: int = 0  # 0 if each task sees all the GPUs
    memory_option: str = "mem"


def translate(lines: SbatchLines, options: dict[str, Any]) -> Layout:
    """Add the demand to `options`. What is there stays, and an amount for each GPU or processor goes by it."""
    is_one_node = options.get("nodes") == 1
    if is_one_node:
        del options["nodes"]
    if (lines.take("nodes", slurm_values.least_nodes) or 1) > 1 and not is_one_node:
        raise lines.mistake("nodes", _ONE_NODE, "to run it as on one node, put --nodes 1 before --script")
    per_task = _tres_per_task(lines)
    models: dict[str, str] = {}  # the option that names each
    gpus = _gpus_of_node(lines, options, models)
    gpus_per_task = _count(lines, "gpus-per-task", models) or _count_in(lines, "tres-per-task", per_task, models)
    tasks = _tasks(lines, gpus, gpus_per_task, is_one_node)
    gpus = max(gpus, gpus_per_task * (tasks or 1))
    if tasks_per_gpu := lines.take("ntasks-per-gpu", positive):
        gpus = gpus or (tasks or 0) // tasks_per_gpu
        tasks = tasks or gpus * tasks_per_gpu
    gpus = _settle_gpus(lines, options, gpus, models)

    cpus_per_task = lines.take("cpus-per-task", positive)
    if "cpu" in per_task:
        cpus_per_task = cpus_per_task or lines.take("tres-per-task", lambda _: positive(per_task["cpu"]))
    if cpus := _cpus(lines, tasks, cpus_per_task, gpus):
        options.setdefault("cpus", cpus)
    memory_option = _memory(lines, options, gpus)
    if lines.peek("gpu-bind") == "none":
        lines.drop("gpu-bind")
        gpus_per_task = 0
    return Layout(tasks or 1, gpus_per_task, memory_option)


def _tres_per_task(lines: SbatchLines) -> dict[str, str]:
    found = dict(lines.take("tres-per-task", slurm_values.resources) or ())
    for name in sorted(found.keys() - {"cpu", "gpu"}):
        lines.ignore("tres-per-task", "gpud counts only cpu and gres/gpu", part=name)
    return found


def _count(lines: SbatchLines, name: str, models: dict[str, str], text: str | None = None) -> int:
    """The GPUs in an option's value, or in `text`, a part of that. Their model is added to `models`."""
    model, number = lines.take(name, lambda value: typed_count(value if text is None else text)) or ("", 0)
    if model and number:
        models[model] = name
    return number


def _count_in(lines: SbatchLines, name: str, resources: dict[str, str], models: dict[str, str]) -> int:
    return _count(lines, name, models, resources["gpu"]) if "gpu" in resources else 0


def _gpus_of_node(lines: SbatchLines, options: dict[str, Any], models: dict[str, str]) -> int:
    by_gres = 0
    for name, rest in lines.take("gres", slurm_values.resources) or ():
        if name.lower() in ("gpu", "gpus"):
            by_gres = _count(lines, "gres", models, rest)
        elif name in _PARTS_OF_GPUS:
            lines.remark("gres", f"{name} is taken as --share: the job may sit beside other sharers")
            options.setdefault("share", True)
        else:
            lines.ignore("gres", "to set it aside, add a line such as #GPUD --res NAME", part=name)
    per_node = _count(lines, "gpus-per-node", models)
    per_socket = _count(lines, "gpus-per-socket", models)
    if per_socket:
        per_socket *= lines.take("sockets-per-node", positive) or 1
    return max(_count(lines, "gpus", models), by_gres or per_node, per_socket)


def _tasks(lines: SbatchLines, gpus: int, gpus_per_task: int, is_one_node: bool) -> int | None:
    """None if the script does not say."""
    tasks, per_node = lines.take("ntasks", positive), lines.take("ntasks-per-node", positive)
    if tasks and per_node and tasks > per_node:
        if not is_one_node:
            why = f"at {per_node} for each node, that takes several nodes, and {_ONE_NODE}"
            raise lines.mistake("ntasks", why, "to run it as on one node, put --nodes 1 before --script")
        tasks = per_node
    if not (tasks or per_node) and gpus_per_task and "gpus" in lines:
        return max(1, gpus // gpus_per_task)
    return tasks or per_node


def _settle_gpus(lines: SbatchLines, options: dict[str, Any], gpus: int, models: dict[str, str]) -> int:
    """Put the GPUs in `options`, and return how many the job will have at least."""
    if "gpu_ids" in options:
        return len(options["gpu_ids"])
    if len(models) > 1 and "type" not in options:
        why = f"gpud cannot give one job both {' and '.join(models)}"
        raise lines.mistake(list(models.values())[-1], why, "name one type, or give --type with alternatives")
    if not gpus and any(name in options for name in _IMPLY_A_GPU):
        gpus = 1
    least: int = options.setdefault("gpus", (gpus, None))[0]
    if models and least:
        options.setdefault("type", _spellings(next(iter(models))))
    return least


def _spellings(model: str) -> list[str]:
    """Slurm's types cannot hold a space, so rtx_3090 and rtx3090 both stand for the driver's "RTX 3090"."""
    spaced = re.sub(r"(?i)\b([rg]tx)(?=a?[0-9])", r"\1 ", re.sub("[_-]", " ", model))
    spaced = re.sub(r"(?i)(?<=[0-9]{4})(ti|ada)\b", r" \1", spaced)
    return list(dict.fromkeys([model, model.replace("_", "-"), spaced]))


def _cpus(lines: SbatchLines, tasks: int | None, cpus_per_task: int | None, gpus: int) -> int:
    """0 if the script does not say. Slurm would give one processor, but gpud need not limit the job."""
    cpus = tasks or 0
    if cpus_per_gpu := lines.take("cpus-per-gpu", positive):
        if cpus_per_task:
            raise lines.mistake("cpus-per-gpu", "it cannot go with --cpus-per-task", "leave out one of them")
        cpus = max(cpus, cpus_per_gpu * gpus)
        if not gpus:
            lines.ignore("cpus-per-gpu", "the job has no GPU")
    elif cpus_per_task:
        cpus = cpus_per_task * (tasks or 1)
    return max(cpus, lines.take("mincpus", positive) or 0)


def _memory(lines: SbatchLines, options: dict[str, Any], gpus: int) -> str:
    """Put the RAM in `options`, and return the name of the option that asks for it."""
    names = [name for name in _MEMORY_OPTIONS if name in lines]
    if not names or "ram" in options:
        lines.drop(*names)
        return names[0] if names else "mem"
    name = names[0]
    if len(names) > 1:
        raise lines.mistake(names[1], f"it cannot go with --{name}", "leave out one of them")
    size = lines.take(name, slurm_values.size) or 0
    times = {"mem": 1, "mem-per-cpu": options.get("cpus") or 1, "mem-per-gpu": gpus}[name]
    if not size:
        lines.ignore(name, "the job's memory is not limited, but none is set aside for it")
    elif not times:
        lines.ignore(name, "the job has no GPU")
    else:
        options["ram"] = size * times
    return name
