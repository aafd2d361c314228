"""Installed outside the checkout, as a new user would. It needs a package index."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.harness import need_program

ROOT = Path(__file__).parents[2]


def run(*argv, **options):
    result = subprocess.run(argv, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.programs
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_first_command(folder, source):
    need_program("git")
    # A repository of its own, so that changes not yet committed are tested too.
    copy = folder / "copy"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "dist"))
    pip = [sys.executable, "-m", "pip"]
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", folder, copy)
        (package,) = folder.glob("gpud-*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
            run(*git, *step)
        package = f"git+file://{copy}"
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    run(*pip, "--python", folder / "venv/bin/python", "install", "--no-compile", package)
    shutil.rmtree(copy)

    env = {"PATH": f"{folder}/venv/bin:/usr/bin:/bin"}
    first = "gpud try --simulate 2 -- gpuctl run -n 1 -- printenv CUDA_VISIBLE_DEVICES"
    assert run("sh", "-c", first, cwd=folder, env=env) == "0\n"
    assert run("gpud", "try", "--simulate", "h100x8", "gpuctl", "ls", "--free", env=env) == "0,1,2,3,4,5,6,7\n"
