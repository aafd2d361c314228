"""`submit --snapshot` of a large repository. It needs neither root nor Slurm."""

import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.harness import GPUCTL, Gpud

FILES, FOLDERS, MEAN_SIZE = 10_000, 500, 4096
DATA_FILES, DATA_SIZE = 10_000, 10_000_000  # 100 GB, in sparse files
ROUNDS = 7
AIMS = {"the first": 2.0, "unchanged": 0.5}


def make_repository(root):
    chance = random.Random(1)
    for number in range(FILES):
        path = root / f"src/part{number % FOLDERS // 20}/package{number % FOLDERS}/module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# {chance.randbytes(int(chance.expovariate(2 / MEAN_SIZE))).hex()}\n")
    (root / "corpus").mkdir()
    for number in range(DATA_FILES):
        with (root / f"corpus/{number}.bin").open("wb") as file:
            file.truncate(DATA_SIZE)
    (root / ".gitignore").write_text("corpus/\n")
    (root / "train.py").write_text("import json, logging, pathlib\n")
    git = ["git", "-c", "user.name=Bench", "-c", "user.email=bench@example.org", "-c", "gc.auto=0"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Begin"]):
        subprocess.run([*git, *arguments], cwd=root, check=True)


def snapshots():
    # /tmp may be in memory, where a copy would cost less than in a home.
    with tempfile.TemporaryDirectory(prefix="gpud-bench-", dir="/var/tmp") as folder:
        measure(Path(folder))


def measure(folder):
    root = folder / "repository"
    root.mkdir()
    make_repository(root)
    gpud = Gpud(folder)

    def submit(*options, status=0):
        os.sync()
        start = time.perf_counter()
        result = gpud.run([GPUCTL, "submit", "--hold", *options, "--", "python", "train.py"], cwd=root)
        seconds = time.perf_counter() - start
        assert result.returncode == status, result.stderr
        return seconds

    def one_round(number):
        gpud.env["XDG_STATE_HOME"] = str(folder / f"home{number}")
        figures = {"with no snapshot": submit(), "the first": submit("--snapshot"), "unchanged": submit("--snapshot")}
        with (root / "train.py").open("a") as file:
            file.write("# edited\n")
        figures["one file edited"] = submit("--snapshot")
        (root / ".gitignore").write_text("")
        figures["refused: data not ignored"] = submit("--snapshot", status=1)
        (root / ".gitignore").write_text("corpus/\n")
        return figures

    try:
        gpud.start(1)
        load = os.getloadavg()[0]
        rounds = [one_round(number) for number in range(ROUNDS)]
    finally:
        gpud.close()
    print(f"\nsubmit --snapshot, the whole process: {FILES:,} files, and {DATA_FILES * DATA_SIZE / 1e9:.0f} GB ignored")
    print(f"  load average {load:.1f} before, {os.getloadavg()[0]:.1f} after, on {os.cpu_count()} processors")
    for name in rounds[0]:
        seconds = [figures[name] for figures in rounds]
        aim = f"  aim {AIMS[name] * 1000:.0f} ms" if name in AIMS else ""
        print(f"  {name:28} {statistics.median(seconds) * 1000:7.0f} ms, at most {max(seconds) * 1000:5.0f}{aim}")
