"""The source of an earlier release, taken from git's history once and then kept in build/releases."""

import compileall
import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.harness import need, need_program

ROOT = Path(__file__).parents[2]
CACHE = ROOT / "build/releases"
COMMITS = {
    "0.1.0": "d5f1b39dc72cc23797b4ae31a30520cdf770473a",
    "0.2.0": "7ed40af8ac7fff001cdb466030db505f8a30f516",
    "0.3.0": "f9ea8a0a98720ae425d68ef9cdf54c516f17261d",
}
VERSION = "0.1.0"  # the default
PYTHON_PACKAGES = ("gpuctl", "gpud")


def get(version=VERSION):
    """The folder of that release's checkout."""
    folder = CACHE / version
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            _extract(version, folder)
    return folder


def use_code(gpud, client, daemon):
    """Have the clients run the code in one folder, and the daemon that in another."""
    for environment, folder in ((gpud.env, client), (gpud.daemon_env, daemon)):
        environment["PYTHONPATH"] = str(folder)
    found = gpud.run([sys.executable, "-c", "import gpuctl; print(gpuctl.__path__[0])"]).stdout
    assert found == f"{client}/gpuctl\n"


def is_in_history(version=VERSION):
    if not shutil.which("git"):
        return False
    command = ["git", "cat-file", "-e", COMMITS[version]]
    return subprocess.run(command, cwd=ROOT, stderr=subprocess.DEVNULL).returncode == 0


def _extract(version, folder):
    need_program("git")
    need(is_in_history(version), f"the commit of release {version}, which `git fetch --unshallow` brings")
    draft = CACHE / "draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    archive = subprocess.check_output(["git", "archive", COMMITS[version], ":!tests"], cwd=ROOT)
    subprocess.run(["tar", "--extract", "--directory", draft], input=archive, check=True)
    for name in PYTHON_PACKAGES:
        compileall.compile_dir(draft / name, quiet=1)
    draft.rename(folder)
