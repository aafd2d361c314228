"""An upgrade may replace gpuctl's files at any time, so a process that has begun to wait imports no more of them."""

import shutil
import sys
from pathlib import Path

import gpuctl
from tests.support.harness import PATIENCE, finish, line_from, process_state, until
from tests.web.support import Web

USES_THE_API = """
import gpuctl
gpuctl.status(); print(flush=True); input()
with gpuctl.lease(0):
    print(gpuctl.submit(["echo", "{task}"], 0, array=range(2)).wait().ok)
try:
    gpuctl.status(on="-x")
except gpuctl.UsageError:
    gpuctl.Job(1, on="a,b").info()
"""


def test_waiting_processes_need_no_file(gpud):
    gpud.start(1)
    copy = gpud.folder / "lib/gpuctl"
    shutil.copytree(Path(gpuctl.__file__).parent, copy)
    gpud.env["PYTHONPATH"] = str(copy.parent)
    assert gpud.run([sys.executable, "-c", "import gpuctl; print(gpuctl.__path__[0])"]).stdout == f"{copy}\n"

    held = gpud.hold()
    waiter = gpud.queue("sh", "-c", "sleep 600 & exit 5")
    (keeper,) = gpud.children_of(waiter.pid)
    until(lambda: gpud.children_of(keeper) and process_state(keeper) == "S", "the keeper to be ready")
    script = gpud.popen(["sh", "-c", "gpuctl request; exit"])
    assert "is waiting" in line_from(script.stderr)
    submitted = gpud.gated("-n", 0)
    follower, awaiter = gpud.spawn("logs", "-f", submitted), gpud.spawn("wait", submitted)
    assert line_from(follower.stdout) == "attempt 1"
    assert "is running" in line_from(awaiter.stderr)
    program = gpud.popen([sys.executable, "-c", USES_THE_API], stdin=-1)
    line_from(program.stdout)
    web = Web(gpud)

    shutil.rmtree(copy)
    del gpud.env["PYTHONPATH"]
    assert finish(held, 3) == ""
    assert (waiter.wait(PATIENCE), script.wait(PATIENCE)) == (5, 0)
    gpud.open_gate(submitted, 7)
    assert (follower.wait(PATIENCE), awaiter.wait(PATIENCE)) == (0, 7)
    out, said = program.communicate("\n", timeout=PATIENCE)
    assert (out, "UsageError: cannot do that on the pool" in said) == ("True\n", True), said
    gpud.ok("wait", web.job_of("echo {task}\necho b", as_sweep=True))
