"""The stand-in for docker. Only the verbs that start something are looked at."""

from gpuctl.runner.containers import compose, creating, dockerd, existing, gpus, image, podman, words
from gpuctl.runner.containers.engine import OUTSIDE, Engine, warn
from gpuctl.runner.containers.job import Job
from gpuctl.runner.containers.words import Option

_OF_SWARM = (["service", "create"], ["stack", "deploy"], ["stack", "up"])


def adapt(engine: Engine, job: Job, arguments: list[str]) -> list[str]:
    global_options, command = words.split(arguments, words.GLOBAL_SWITCHES)
    before = words.join(global_options)
    verb, rest = words.verb(command)
    if verb == "compose":
        return [*before, "compose", *compose.adapt(engine, job, before, rest)]
    if command[:2] in _OF_SWARM:
        warn(f"what `docker {' '.join(command[:2])}` starts is outside the job: {OUTSIDE}", "use `docker run`")
    if verb not in ("run", "create", *existing.VERBS):
        return arguments
    options, operands = words.split(rest, words.RUN_SWITCHES)
    if not rest or words.has(options, ["--help"]):
        return arguments

    server = dockerd.server(engine, before)
    if server.is_podman:
        return podman.adapt(engine, job, arguments)
    if server.warn_if_remote():
        return arguments
    if verb in existing.VERBS:
        found = existing.marks(engine, job, before, existing.named_by(verb, rest))
        if existing.review(engine, job, verb, found) and found and verb != "exec":
            server.parent_for(job)  # it refuses if the job is over
        return arguments

    creating.refuse_escapes(options)
    creating.warn_of_mistakes(job, options)
    source = image.named_in(engine, before, operands)
    options = creating.for_job(engine, job, options, source, can_give_gpus=gpus.has_toolkit(), by_cdi=False)
    if parent := server.parent_for(job):
        options = [Option("--cgroup-parent", parent), *(each for each in options if each.name != "--cgroup-parent")]
    return [*before, verb, *words.join(options), *operands]
