"""`make test-oldest` tests the very versions that the package claims to work with."""

import re
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from gpuctl.protocol.tomlfile import read_toml

ROOT = Path(__file__).parents[1]


def test_the_oldest_lock_has_each_dependency_at_its_lower_bound():
    locked = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements-oldest.lock").read_text(), re.M))
    project = read_toml(ROOT / "pyproject.toml").values["project"]
    for requirement in map(Requirement, project["dependencies"] + project["optional-dependencies"]["executor"]):
        (bound,) = (each.version for each in requirement.specifier if each.operator == ">=")
        assert Version(locked[requirement.name]) == Version(bound), requirement
