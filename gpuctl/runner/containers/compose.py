"""The stand-in for Compose.

Compose is asked for the project with all its files merged, and then gets a changed copy of that as its only file.
An override file would not do: it can add to a service's list of GPUs, but cannot replace it.
"""

import json
import os
import sys
from typing import Any

from gpuctl.client import programs
from gpuctl.protocol import syscalls
from gpuctl.protocol.units import commas
from gpuctl.protocol.wire import Refusal
from gpuctl.runner.containers import dockerd, existing, services, words
from gpuctl.runner.containers.engine import OUTSIDE, Engine, warn
from gpuctl.runner.containers.job import LABEL, Job
from gpuctl.runner.containers.words import Option

_SWITCHES = "--all-resources --compatibility --dry-run --no-ansi --verbose -h --help -v --version"
_CREATING = ("up", "run", "create", "scale", "watch")
_FILES = ("-f", "--file")


def adapt_standalone(engine: Engine, job: Job, arguments: list[str]) -> list[str]:
    """For the program docker-compose."""
    if _verb(arguments) not in _CREATING + existing.VERBS:
        return arguments
    if engine.ask("version", "--short").stdout.startswith(b"1."):
        warn(f"docker-compose 1 starts its containers outside the job: {OUTSIDE}", "use Compose 2 or later")
        return arguments
    docker = Engine("docker", programs.locate(b"docker", engine.environment), engine.environment)
    return _adapt(engine, [], docker, [], job, arguments)


def adapt(docker: Engine, job: Job, before: list[str], arguments: list[str]) -> list[str]:
    """For `docker compose`. `before` has docker's own options, and `arguments` come after `compose`."""
    if _verb(arguments) not in _CREATING + existing.VERBS:
        return arguments
    return _adapt(docker, [*before, "compose"], docker, before, job, arguments)


def _verb(arguments: list[str]) -> str:
    command = words.split(arguments, _SWITCHES)[1]
    return command[0] if command and command[1:] != ["--help"] else ""


def _adapt(
    compose: Engine, prefix: list[str], docker: Engine, before: list[str], job: Job, arguments: list[str]
) -> list[str]:
    options, (verb, *rest) = words.split(arguments, _SWITCHES)
    server = dockerd.server(docker, before)
    if server.is_podman:
        warn(f"what Compose starts through podman is outside the job: {OUTSIDE}", "use `podman run`")
        return arguments
    if server.warn_if_remote():
        return arguments
    if verb in existing.VERBS:
        ids = compose.ask(*prefix, *words.join(options), "ps", "--all", "--quiet").stdout.decode().split()
        existing.review(docker, job, verb, existing.marks(docker, job, before, ids))
        return arguments

    project = _project(compose, prefix, options)
    running = _running_elsewhere(docker, before, job, project["name"])
    starts_services = verb != "run" or ("--no-deps" not in rest and _has_dependencies(project))
    spared = _review_running(project["name"], running) if starts_services else set()
    if "--no-recreate" in rest:
        warn("with --no-recreate, a container that exists already starts outside the job", "leave that out")
    if verb == "run" and starts_services:
        _warn_of_dependencies(project, rest, spared)
    chosen = {name: service for name, service in project["services"].items() if name not in spared}
    for name, service in chosen.items():
        services.put_in_job(job, name, service)
    if parent := server.parent_for(job):
        for service in chosen.values():
            service["cgroup_parent"] = parent
    return [*words.join(_with_only_file(options, project)), verb, *rest]


def _project(compose: Engine, prefix: list[str], options: list[Option]) -> dict[str, Any]:
    """With every service, since one that is named on the command line starts whatever its profile."""
    text = sys.stdin.buffer.read() if "-" in words.values(options, *_FILES) else b""
    result = compose.ask(*prefix, *words.join(options), "--profile=*", "config", "--format=json", input=text)
    try:
        project: dict[str, Any] = json.loads(result.stdout)
    except ValueError:
        raise compose.failure("read the Compose project", result.stderr, "check its file's name and text") from None
    sys.stderr.buffer.write(result.stderr)  # such as of a variable that is not set
    sys.stderr.flush()
    project.setdefault("services", {})
    return project


def _has_dependencies(project: dict[str, Any]) -> bool:
    return any(service.get("depends_on") for service in project["services"].values())


def _warn_of_dependencies(project: dict[str, Any], arguments: list[str], spared: set[str]) -> None:
    """Compose leaves them running after a `run`."""
    named = [project["services"][word] for word in arguments if word in project["services"]]
    started = set(named[0].get("depends_on") or ()) - spared if named else set()
    if started:
        text = f"these services go on after this run, and keep the job and its GPUs: {commas(sorted(started))}"
        warn(text, "end the job's script with `docker compose down`, or start them before the job")


def _running_elsewhere(docker: Engine, before: list[str], job: Job, project: str) -> dict[str, str]:
    """The job, or "", of each service that runs outside this one."""
    filters = [f"--filter=label=com.docker.compose.{label}" for label in (f"project={project}", "oneoff=False")]
    format = f'{{{{.Label "com.docker.compose.service"}}}} {{{{.Label "{LABEL}"}}}}'
    lines = docker.ask(*before, "ps", *filters, f"--format={format}").stdout.decode().splitlines()
    return {service: mark for service, _, mark in (line.partition(" ") for line in lines) if mark != job.mark}


def _review_running(project: str, running: dict[str, str]) -> set[str]:
    """The services to leave as they are. Compose would end one whose settings have changed, to make it again."""
    for service, mark in running.items():
        if mark:
            why = f"cannot start the project {project}: its service {service} runs in job {mark.partition('/')[0]}"
            raise Refusal(why, f"give each job a project of its own, with -p {project}-$GPUD_JOB_ID")
    if running:
        text = f"these services run already, and stay outside the job: {commas(sorted(running))}"
        warn(text, "to have them in the job, stop them first with `docker compose down`")
    return set(running)


def _with_only_file(options: list[Option], project: dict[str, Any]) -> list[Option]:
    """The file is in memory, since it may hold secrets and nothing would remove it."""
    fd = syscalls.memfd_create("compose.json")
    os.set_inheritable(fd, True)
    with open(fd, "w", encoding="utf-8", closefd=False) as file:
        json.dump(project, file, ensure_ascii=False)
    kept = [option for option in options if option.name not in _FILES]
    if not words.has(kept, ["--project-directory"]):
        first = [name for name in words.values(options, *_FILES) if name != "-"][:1]
        kept.append(Option("--project-directory", os.path.dirname(os.path.abspath(first[0])) if first else "."))
    if not words.has(kept, ["-p", "--project-name"]):
        kept.append(Option("--project-name", project["name"]))
    return [*kept, Option("--file", f"/dev/fd/{fd}")]
