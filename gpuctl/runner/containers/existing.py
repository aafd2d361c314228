"""`start`, `restart` and `exec` use a container that exists already, and so has its cgroup and its GPUs."""

from gpuctl.protocol.wire import Refusal
from gpuctl.runner.containers import image, words
from gpuctl.runner.containers.engine import OUTSIDE, Engine, warn
from gpuctl.runner.containers.job import LABEL, Job

VERBS = ("start", "restart", "exec")


def named_by(verb: str, arguments: list[str]) -> list[str]:
    switches = words.START_SWITCHES.replace("-t ", "") if verb == "restart" else words.START_SWITCHES
    operands = [word for word in words.split(arguments, switches)[1] if word != "--"]
    return operands[:1] if verb == "exec" else [word for word in operands if not word.startswith("-")]


def marks(engine: Engine, job: Job, before: list[str], containers: list[str]) -> dict[str, str]:
    """The job of each, or "", by the container's name. The real command will complain of any that is missing."""
    if not containers:
        return {}
    format = f'{{{{.Name}}}} {{{{.Image}}}} {{{{index .Config.Labels "{LABEL}"}}}}'
    lines = engine.ask(*before, "container", "inspect", "--format", format, *containers).stdout.decode().splitlines()
    found = {}
    for line in filter(str.strip, lines):
        name, source, mark = line.lstrip("/").replace("<no value>", "").split(" ", 2)
        # An image that was committed in a job hands that job's label on to its containers.
        if mark not in ("", job.mark):
            labels, _ = image.labels_and_variables(engine, before, source)
            if labels.get(LABEL) == mark:
                mark = ""
        found[name] = mark
    return found


def review(engine: Engine, job: Job, verb: str, found: dict[str, str]) -> bool:
    """Whether all that were `found` are this job's."""
    others = {name: mark for name, mark in found.items() if mark != job.mark}
    for name, mark in others.items():
        if mark and verb != "exec":
            whose = "an earlier attempt" if mark.startswith(f"{job.id}/") else f"job {mark.partition('/')[0]}"
            why = f"cannot {verb} container {name}: it was made for {whose}, and would not get the GPUs of this one"
            raise Refusal(why, f"remove it with `{engine.name} rm {name}`, and make it again in this job")
        hint = f"make it in the job, with `{engine.name} run`"
        if verb == "exec":
            hint += ", or pass the job's GPUs with -e CUDA_VISIBLE_DEVICES=$GPUD_GPU_UUIDS"
        warn(f"container {name} is outside this job, and so is what runs in it: {OUTSIDE}", hint)
    return not others
