"""A real Jupyter kernel that is suspended while it is idle. front_end.py stands for the notebook."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.programs.support import ENV, need_programs
from tests.support.driver import CUDA_JOB
from tests.support.harness import finish, line_from, need_cgroups, until

pytestmark = pytest.mark.programs

HERE = Path(__file__).parent
FILL = f"""
import runpy
memory = runpy.run_path({CUDA_JOB[-1]!r})["Memory"](4 << 20, managed=False)
answer = 42
"""


class Notebook:
    def __init__(self, gpud, *demand):
        env = gpud.env | {"PYTHONPATH": str(HERE.parents[1]), "HOME": str(gpud.folder)}
        argv = [ENV / "bin/python", HERE / "front_end.py", "gpuctl", "run", *demand, "--"]
        self.process = gpud.popen(argv, env=env, stdin=subprocess.PIPE, stderr=None)

    def send(self, code):
        print(json.dumps(code), file=self.process.stdin, flush=True)

    def interrupt(self):
        self.send(None)

    def next_output(self):
        """The name of a stream and its text, or "end" and the cell's status."""
        return json.loads(line_from(self.process.stdout))

    def rest(self):
        """What the cell has yet to write on stdout and stderr."""
        streams = {"stdout": "", "stderr": ""}
        while (output := self.next_output())[0] != "end":
            streams[output[0]] += output[1]
        assert output[1] == "ok", streams
        return streams["stdout"], streams["stderr"]


def test_an_idle_kernel_makes_way_and_its_next_cell_waits_for_its_gpu(gpud, make_driver):
    need_programs()
    need_cgroups()
    driver = make_driver(1)
    driver.make_nodes()
    gpud.env |= driver.env
    gpud.start(driver=driver, cgroups=True, poll="100ms")
    assert "ok" in gpud.call("prove_suspend", driver="580.105.08", passed=[driver.uuid(0)], failed=[])
    notebook = Notebook(gpud, "--suspendable", "--idle", "1s")
    notebook.send(FILL)
    assert notebook.rest() == ("", "")

    other = gpud.hold("--time", "10m")
    until(lambda: gpud.job(1)["suspended"], "the kernel to be suspended")
    notebook.send("print(answer)")
    assert "job 1 is suspended: " in notebook.next_output()[1]
    notebook.interrupt()
    printed, said = notebook.rest()
    assert (printed, "without waiting" in said, "Traceback" in said) == ("42\n", True, False)

    notebook.send("print(answer, memory.is_intact())")
    stream, why = notebook.next_output()
    assert (stream, "job 1 is suspended: " in why, str(other.job) in why) == ("stderr", True, True)
    finish(other)
    printed, said = notebook.rest()
    assert (printed, said.splitlines()[-1]) == ("42 True\n", "gpuctl: job 1 runs again")
    assert driver.results("Restore") == [0]
