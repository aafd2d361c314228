"""A real Jupyter kernel with gpuctl's extension, which is suspended while it is idle."""

from pathlib import Path

import pytest

from tests.programs.notebook import FILL, Notebook, start_suspending_site
from tests.support.harness import finish, until

pytestmark = pytest.mark.programs


def test_an_idle_kernel_makes_way_and_its_next_cell_waits_for_its_gpu(gpud, make_driver):
    driver = start_suspending_site(gpud, make_driver)
    with_gpuctl = {"PYTHONPATH": str(Path(__file__).parents[2])}
    notebook = Notebook(gpud, "gpuctl", "run", "--suspendable", "--idle", "1s", "--", env=with_gpuctl)
    notebook.send(FILL)
    assert notebook.rest() == ("", "")

    other = gpud.hold("--time", "10m")
    until(lambda: gpud.job(1)["suspended"], "the kernel to be suspended")
    notebook.send("print(answer)")
    assert "job 1 is suspended: " in notebook.next_output()[1]
    notebook.order("interrupt")
    printed, said = notebook.rest()
    assert (printed, "without waiting" in said, "Traceback" in said) == ("42\n", True, False)

    notebook.send("print(answer, memory.is_intact())")
    stream, why = notebook.next_output()
    assert (stream, "job 1 is suspended: " in why, str(other.job) in why) == ("stderr", True, True)
    finish(other)
    printed, said = notebook.rest()
    assert (printed, said.splitlines()[-1]) == ("42 True\n", "gpuctl: job 1 runs again")
    assert driver.results("Restore") == [0]
