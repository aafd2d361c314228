"""The manual's recipes, and a stand-in for the code that they train."""

import re
import textwrap
from pathlib import Path

from tests.programs.support import BUILD
from tests.support.harness import PATIENCE, until

ENV = BUILD / "studies"
MANUAL = (Path(__file__).parents[3] / "docs/launchers.md").read_text()
GPUS = 2
# A trial says which GPU it has, and stays until the file `go` is there.
MODEL = """
import os, pathlib, time

def train(lr):
    pathlib.Path(f"trial-{os.environ['GPUD_JOB_ID']}-on-{os.environ['GPUD_GPUS']}").touch()
    while not os.path.exists("go"):
        time.sleep(0.02)
    if str(lr) == os.environ.get("DIVERGES_AT"):
        raise FloatingPointError(f"the loss is NaN at {lr}")
    return 10 * lr
"""


def save_recipe(gpud, tool):
    """Write the files of the manual's section on a tool, each named by its first line. Returns how to start it."""
    section = MANUAL.partition(f"\n## {tool}\n")[2].partition("\n## ")[0]
    command = None
    for language, text in re.findall(r"```(\w+)\n(.*?)```", section, re.S):
        if language == "sh":
            command = text
            continue
        name = text.splitlines()[0].removeprefix("# ")
        (gpud.folder / name).parent.mkdir(exist_ok=True)
        (gpud.folder / name).write_text(text)
        command = f"python {name}"
    return command.strip()


def start(gpud, command):
    """It is returned once each GPU has a trial, and more are waiting."""
    process = gpud.popen(["sh", "-c", f"exec {command} >output 2>&1"])

    def is_full():
        assert process.poll() is None, output(gpud)
        waits = any(job["state"] == "queued" for job in gpud.listing()["jobs"])
        return waits and len(trials(gpud)) >= GPUS

    until(is_full, "a trial on each GPU")
    assert sorted(name.rpartition("-")[2] for name in trials(gpud)) == list(map(str, range(GPUS)))
    return process


def trials(gpud):
    return [path.name for path in gpud.folder.glob("trial-*")]


def output(gpud):
    return (gpud.folder / "output").read_text()


def let_finish(gpud, process, status=0):
    (gpud.folder / "go").touch()
    assert process.wait(2 * PATIENCE) == status, output(gpud)
    return output(gpud)


def python(gpud, script):
    """Run a script to its end, and return what it printed."""
    (gpud.folder / "script.py").write_text(textwrap.dedent(script))
    result = gpud.run([ENV / "bin/python", "script.py"])
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
