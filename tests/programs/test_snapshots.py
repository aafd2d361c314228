"""`submit --snapshot` with the editable installs that build tools really make, and under the launchers."""

import shutil
import subprocess
import sys

import pytest

from tests.client.snapshots.project import Project
from tests.programs.support import ENV, need_programs

pytestmark = pytest.mark.programs

PYPROJECT = """[build-system]
requires = ["{requires}"]
build-backend = "{backend}"
[project]
name = "pkg"
version = "1"
scripts = {{ tool = "pkg.cli:main" }}
{more}
"""
SETUPTOOLS = {"requires": "setuptools", "backend": "setuptools.build_meta"}
HATCH = {"requires": "hatchling", "backend": "hatchling.build"}
# Each with the folder that has the package.
BUILDS = {
    "setuptools, by a .pth file": ("src/", SETUPTOOLS | {"more": ""}),
    "setuptools, by a finder": ("", SETUPTOOLS | {"more": '[tool.setuptools]\npackages = ["pkg"]'}),
    "hatch, by a finder": (
        "src/",
        HATCH | {"more": 'dependencies = ["editables"]\n[tool.hatch.build]\ndev-mode-exact = true'},
    ),
    "uv": ("src/", {"requires": "uv_build", "backend": "uv_build", "more": ""}),
}
CLI = """import importlib.resources
def main():
    print((importlib.resources.files("pkg") / "word.yaml").read_text())
"""
RANK = """import os, torch.utils.data, model
if __name__ == "__main__":
    rows = torch.utils.data.DataLoader(model.Rows(), num_workers=1, multiprocessing_context="spawn")
    os.write(1, f"{next(iter(rows))[0]}\\n".encode())
"""
MODEL = "class Rows:\n    def __len__(self): return 1\n    def __getitem__(self, _): return 'frozen'\n"


@pytest.fixture(autouse=True)
def activated(gpud):
    need_programs()
    gpud.env |= {"PATH": f"{ENV}/bin:{gpud.env['PATH']}", "UV_PYTHON": sys.executable}
    gpud.env.pop("VIRTUAL_ENV", None)


def logs_of_held(gpud, ids):
    for id in ids:
        gpud.ok("update", id, "--unhold")
    gpud.ctl("wait", *ids)
    return [[line for line in gpud.ok("logs", id).splitlines() if not line.startswith("gpud: ")] for id in ids]


@pytest.mark.parametrize("build", BUILDS)
def test_an_editable_install_runs_as_submitted(gpud, build):
    place, settings = BUILDS[build]
    sources = {f"{place}pkg/__init__.py": "", f"{place}pkg/cli.py": CLI, f"{place}pkg/word.yaml": "frozen"}
    sources["scripts/train.py"] = "from pkg.cli import main\nmain()\n"
    project = Project(gpud.folder, sources | {"pyproject.toml": PYPROJECT.format(**settings)})
    subprocess.run(["uv", "sync", "--quiet"], cwd=project.root, env=gpud.env, check=True)
    gpud.start(2)

    def submit(*commands):
        return [gpud.submit("--snapshot", "--hold", "--", *each.split(), cwd=project.root) for each in commands]

    after_breaking = submit(".venv/bin/tool", "uv run -q tool", "uv run -q scripts/train.py")
    after_deleting = submit(".venv/bin/tool", "uv run --no-sync tool", "uv run --no-sync scripts/train.py")
    project.spoil(sources)
    assert logs_of_held(gpud, after_breaking) == [["frozen"]] * 3
    for name in (place or "pkg", "scripts"):
        shutil.rmtree(project.root / name)
    assert logs_of_held(gpud, after_deleting) == [["frozen"]] * 3


@pytest.mark.parametrize(("launcher", "ranks"), [("torchrun --nproc_per_node 2", 2), ("accelerate launch --cpu", 1)])
def test_ranks_and_their_loader_workers_run_as_submitted(gpud, launcher, ranks):
    project = Project(gpud.folder, {"train.py": RANK, "model.py": MODEL})
    id = gpud.start(2).submit("--snapshot", "--hold", "--", *launcher.split(), "train.py", cwd=project.root)
    project.delete("train.py", "model.py")
    (log,) = logs_of_held(gpud, [id])
    assert log.count("frozen") == ranks, log
