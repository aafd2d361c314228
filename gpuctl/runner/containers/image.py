"""The variables that an image sets. One that `docker commit` made in a job has that job's as well."""

import json
from dataclasses import dataclass

from gpuctl.runner.containers.engine import Engine

VARIABLES_LABEL = "gpud.variables"  # the names of those that gpud gave a container


@dataclass(frozen=True)
class Image:
    own_variables: frozenset[str] = frozenset()
    old_variables: frozenset[str] = frozenset()  # of the job that it was made in


def labels_and_variables(engine: Engine, before: list[str], name: str) -> tuple[dict[str, str], list[str]]:
    """Both are empty for an image that has not been pulled yet."""
    result = engine.ask(*before, "image", "inspect", "--format", "{{json .Config}}", "--", name)
    config = (json.loads(result.stdout) if result.returncode == 0 else None) or {}
    return config.get("Labels") or {}, config.get("Env") or []


def named_in(engine: Engine, before: list[str], operands: list[str]) -> Image:
    """`operands` are those of a `run`: the image, and then its command."""
    names = [word for word in operands[:2] if word != "--"]
    if not names:
        return Image()
    labels, entries = labels_and_variables(engine, before, names[0])
    variables = frozenset(entry.partition("=")[0] for entry in entries)
    old = variables.intersection(labels.get(VARIABLES_LABEL, "").split())
    return Image(variables - old, old)
