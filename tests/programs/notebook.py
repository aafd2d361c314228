"""The test's side of front_end.py."""

import json
import subprocess
from pathlib import Path

from tests.programs.support import ENV, need_programs
from tests.support.driver import CUDA_JOB
from tests.support.harness import line_from, need_cgroups

FILL = f"""
import runpy
memory = runpy.run_path({CUDA_JOB[-1]!r})["Memory"](4 << 20, managed=False)
answer = 42
"""


def start_suspending_site(gpud, make_driver, tables=""):
    """One GPU, on which gpud may suspend jobs by itself."""
    need_programs()
    need_cgroups()
    driver = make_driver(1)
    driver.make_nodes()
    gpud.env |= driver.env
    gpud.tables = tables
    gpud.start(driver=driver, cgroups=True, poll="100ms")
    assert "ok" in gpud.call("prove_suspend", driver="580.105.08", passed=[driver.uuid(0)], failed=[])
    return driver


class Notebook:
    def __init__(self, gpud, *arguments, env=None):
        argv = [ENV / "bin/python", Path(__file__).with_name("front_end.py"), *arguments]
        env = gpud.env | {"HOME": str(gpud.folder)} | (env or {})
        self.process = gpud.popen(argv, env=env, stdin=subprocess.PIPE, stderr=None)

    def order(self, *order):
        print(json.dumps(order), file=self.process.stdin, flush=True)

    def ask(self, order):
        self.order(order)
        name, result = self.next_output()
        assert name == order, result
        return result

    def send(self, code):
        self.order("run", code)

    def next_output(self):
        """The name of a stream and its text, or "end" and the cell's status."""
        return json.loads(line_from(self.process.stdout))

    def rest(self, status="ok"):
        """What the cell has yet to write on stdout and stderr."""
        streams = {"stdout": "", "stderr": ""}
        while (output := self.next_output())[0] != "end":
            streams[output[0]] += output[1]
        assert output[1] == status, streams
        return streams["stdout"], streams["stderr"]

    def run(self, code, status="ok"):
        self.send(code)
        return self.rest(status)
