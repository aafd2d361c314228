"""A grid of 200 from a snapshot, from its submission to its summary."""

import json
import shlex
import subprocess
import sys

from tests.support.harness import finish, need_program, until

# Of the 200 tasks, five need a larger GPU, four meet a bug, and two need more time.
TRAIN = """
import os, sys, time
import model

size, seed = map(int, sys.argv[1:])
if size == 8 and seed < 5 and os.environ["GPUD_GPUS"] in os.environ["SMALL_GPUS"].split():
    print("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", file=sys.stderr)
    sys.exit(1)
if size == 2 and seed < 2 and not os.path.exists("fast"):
    time.sleep(999)
score = model.score(size, seed)
with open(f"results/{size}-{seed}", "w") as result:
    result.write(f"{score}\\n")
"""
MENDED = "def score(size, seed):\n    return size\n"
WITH_BUG = MENDED.replace("return size", "return {}[seed] if size == 1 and seed < 4 else size")
MACHINE = """
[[gpu]]
count = 3
name = "Small"
memory = "24G"

[[gpu]]
name = "Large"
memory = "80G"
"""


def test_eleven_fail_in_three_ways_and_are_mended(gpud):
    need_program("git")
    (code := gpud.folder / "code").mkdir()
    (code / "results").mkdir()
    (code / ".gitignore").write_text("results\nfast\n")
    (code / "train.py").write_text(TRAIN)
    (code / "model.py").write_text(WITH_BUG)
    subprocess.run(["git", "init", "-q"], cwd=code, check=True)
    (gpud.folder / "machine.toml").write_text(MACHINE)
    gpud.start(gpud.folder / "machine.toml")
    gpud.env["SMALL_GPUS"] = "0 1 2"

    def ok(*words):
        return gpud.ok(*words, cwd=code)

    large = gpud.hold("--gpu-ids", "3")
    grid = ["--param", "size=1,2,4,8", "--param", "seed=0-49", sys.executable, "train.py", "{size}", "{seed}"]
    sweep = int(ok("submit", "--snapshot", "--hold", "--time", "1h", *grid))
    ok("submit", "-n", "0", "--after", sweep, "sh", "-c", "cat results/* > summary")
    for name in ("train.py", "model.py"):
        (code / name).write_text("def half_saved(:")
    ok("update", sweep, "--unhold")
    until(lambda: gpud.job(sweep)["tasks"]["done"] + gpud.job(sweep)["tasks"]["failed"] > 100)
    until(lambda: gpud.job(sweep)["tasks"]["done"] + gpud.job(sweep)["tasks"]["failed"] == 198)
    for task in (50, 51):  # a short limit from the start could catch other tasks on a busy machine
        ran = gpud.call("show", job=sweep, task=task)["ok"]["job"]
        ok("update", f"{sweep}.{task}", "--time", f"{int(3600 - ran['time_left']) + 3}s")
    assert gpud.ctl("wait", sweep).returncode == 1
    finish(large)

    shown = ok("show", sweep)
    assert "11 tasks did not succeed" in shown
    assert "5  CUDA out of memory" in shown
    assert "all with size=8" in shown
    out_of_memory, bug, too_slow = (shlex.split(line)[1:] for line in shown.splitlines() if "gpuctl retry" in line)
    assert out_of_memory == ["retry", str(sweep), "--cause", "cuda-oom", "--gpu-mem", "78G", "--with-dependants"]
    again = json.loads(ok(*out_of_memory, "--wait", "--json"))
    assert (again["tasks"]["spans"], again["tasks"]["done"]) == ([[150, 154, 1]], 5)

    (code / "fast").touch()
    ok(*too_slow, "--wait")
    assert not (code / "summary").exists()
    (code / "train.py").write_text(TRAIN)
    (code / "model.py").write_text(MENDED)
    assert bug[2:] == ["--cause", "KeyError", "--snapshot", "--with-dependants"]
    ok(*bug, "--wait")
    assert sorted(map(int, (code / "summary").read_text().split())) == sorted([1, 2, 4, 8] * 50)
