"""`gpuctl kernel install`, and its kernels under the real jupyter_client. Their Python does not have gpuctl."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.programs.notebook import FILL, Notebook, start_suspending_site
from tests.programs.support import ENV, need_programs
from tests.support.harness import assert_refused, command_line, finish, until

pytestmark = pytest.mark.programs

WHERE = "import os; print(os.environ['GPUD_JOB_ID'], os.environ['CUDA_VISIBLE_DEVICES'])"
SLEEP = "import time; print(flush=True); time.sleep(1000)"
FOLDER = "import ipykernel, os; print(os.path.dirname(ipykernel.get_connection_file()))"


@pytest.fixture(autouse=True)
def _in_the_environment(gpud):
    need_programs()
    outer = ("CONDA_PREFIX", "JUPYTER_", "XDG_DATA_HOME", "PYTHONPATH")
    gpud.env = {name: value for name, value in gpud.env.items() if not name.startswith(outer)}
    gpud.env |= {"HOME": str(gpud.folder), "VIRTUAL_ENV": str(ENV)}
    yield
    # The harness would kill the relays too, before they had removed their folders.
    for pid in running(gpud, b"front_end.py"):
        os.kill(pid, signal.SIGKILL)
    until(lambda: not running(gpud, b"relay.py"), "the relays to end")


def install(gpud, *options):
    return gpud.ok("kernel", "install", *options).strip()


def jupyter(gpud, *arguments):
    result = gpud.run([ENV / "bin/jupyter", "kernelspec", *arguments])
    assert result.returncode == 0, result.stderr
    return result.stdout


def running(gpud, *words):
    """This test's processes that have one of the words in their command."""
    return [pid for pid in gpud.processes() if any(word in command_line(pid) for word in words)]


def await_nothing_left(gpud):
    until(lambda: not gpud.listing()["jobs"], "every job to end")
    until(lambda: not running(gpud, b"ipykernel_launcher", b"relay.py", b"gpu-keeper"), "the kernels' processes to end")


def test_two_kernels_get_two_gpus_and_work_as_any_kernel_does(gpud):
    name = install(gpud.start(2), "--env", "WORD=a b")
    first = Notebook(gpud, name, env={"JPY_SESSION_NAME": "/project/plots.ipynb"})
    assert first.run(WHERE) == ("1 0\n", "")
    second = Notebook(gpud, name, env={"MANAGER_OPTIONS": json.dumps({"transport_encryption": "required"})})
    assert second.run(WHERE) == ("2 1\n", "")
    job = gpud.job(1)
    assert (job["name"], job["demand"]["suspendable"], job["demand"]["idle"]) == ("kernel of plots.ipynb", False, None)
    assert "No module named" in first.run("import gpuctl", "error")[1]
    assert first.run("print(input('hello'), os.environ['WORD'])") == ("HELLO a b\n", "")
    assert first.run("for n in range(3000): print(n, flush=True)")[0].split() == list(map(str, range(3000)))

    # The cells behind an interrupted one do not run. Some front ends send the signal, whatever the spec says.
    for interrupt in (["interrupt"], ["signal", signal.SIGINT]):
        first.send("import subprocess; child = subprocess.Popen(['sleep', '1000']); " + SLEEP)
        first.send("print('behind')")
        assert first.next_output() == ["stdout", "\n"]
        first.order(*interrupt)
        assert "KeyboardInterrupt" in first.rest("error")[1]
        assert first.rest("aborted") == ("", "")
        assert first.run("print(child.wait())") == (f"{-signal.SIGINT}\n", "")

    folder = Path(first.run(FOLDER)[0].strip())
    first.ask("restart")
    assert first.run(WHERE)[0] == "3 0\n"
    assert (gpud.job(1)["state"], folder.exists()) == ("done", False)
    assert first.ask("shutdown") == 0

    # A kernel that dies by itself is seen to die, so that the front end starts another.
    second.send("os.kill(os.getpid(), 9)")
    assert second.ask("await_exit") == 128 + 9
    await_nothing_left(gpud)


def test_on_a_full_machine_the_notebook_says_why_it_waits(gpud):
    name, holder = install(gpud.start(1)), gpud.hold()
    notebook = Notebook(gpud, name)
    while_waiting = notebook.ask("info")
    assert while_waiting["beats"]

    notebook.send("print('never')")
    notebook.send("print('nor this')")
    stream, why = notebook.next_output()
    assert (stream, why.startswith("gpuctl: job 2 is waiting, next in line: ")) == ("stderr", True)
    notebook.order("interrupt")
    assert "has not run" in notebook.rest("error")[1]
    assert notebook.rest("aborted") == ("", "")
    assert gpud.job(2)["state"] == "queued"

    notebook.ask("restart")
    gpud.await_state(2, "cancelled")
    notebook.send(WHERE)
    notebook.send("print('next')")
    assert "job 3 is waiting" in notebook.next_output()[1]
    gpud.kill()
    assert "gpud is away" in notebook.next_output()[1]
    gpud.start()
    finish(holder)
    printed, said = notebook.rest()
    assert (printed, said.splitlines()[-1]) == ("3 0\n", "gpuctl: job 3 has started on GPU 0")
    assert notebook.rest() == ("next\n", "")
    assert notebook.ask("info") == while_waiting

    other = Notebook(gpud, name)
    assert other.ask("shutdown") == 0
    gpud.await_state(4, "cancelled")


@pytest.mark.usefixtures("both_ways")
def test_a_killed_front_end_or_kernel_leaves_no_job(gpud):
    name = install(gpud.start(2))
    # One after the other: two front ends that start at once may choose the same port.
    busy = Notebook(gpud, name)
    folders = [Path(busy.run(FOLDER)[0].strip())]
    doomed = Notebook(gpud, name)
    folders.append(Path(doomed.run(FOLDER)[0].strip()))
    busy.send(SLEEP)
    busy.next_output()
    waiting = Notebook(gpud, name)
    waiting.ask("info")
    assert len(gpud.listing()["jobs"]) == 3

    waiting.process.kill()
    busy.process.kill()
    doomed.order("signal", signal.SIGKILL)
    await_nothing_left(gpud)
    assert not any(folder.exists() for folder in folders)
    gpud.await_gpus("free", "free")


def test_a_kernel_that_gpud_ends_or_refuses_says_why_and_takes_no_new_job(gpud):
    notebook = Notebook(gpud, install(gpud.start(1), "--max-wait", "0"))
    notebook.send(SLEEP)
    notebook.next_output()
    gpud.ok("cancel", 1)
    for said in (notebook.rest("error")[1], notebook.run("1", "error")[1]):
        assert ("job 1 has ended: " in said, "cancel" in said, "restart the kernel" in said) == (True, True, True)
    assert gpud.listing()["jobs"] == []

    holder = gpud.hold()
    notebook.ask("restart")
    assert "cannot start now: " in notebook.run("1", "error")[1]
    finish(holder)
    gpud.await_gpus("free")
    notebook.ask("restart")
    assert notebook.run(WHERE) == ("4 0\n", "")

    gpud.stop()
    printed, said = notebook.run("print('it runs all the same')")
    assert (printed, "cannot reach gpud" in said) == ("it runs all the same\n", True)
    assert notebook.run("1") == ("", "")
    notebook.ask("restart")
    assert "cannot reach gpud" in notebook.run("1", "error")[1]


def test_an_idle_kernel_makes_way_and_asks_for_its_gpu_before_a_cell(gpud, make_driver):
    driver = start_suspending_site(gpud, make_driver, '[idle]\nwarn = "1s"\n')
    notebook = Notebook(gpud, install(gpud))
    assert notebook.run(FILL) == ("", "")

    other = gpud.hold("--time", "10m")
    until(lambda: gpud.job(1)["suspended"], "the kernel to be suspended")
    assert notebook.run("# no gpu\nprint(answer)") == ("42\n", "")
    assert not gpud.job(1)["suspension"]["wanted"]
    notebook.send("answer = 0")
    assert "job 1 is suspended: " in notebook.next_output()[1]
    notebook.order("interrupt")
    assert "has not run" in notebook.rest("error")[1]

    notebook.send("print(answer, memory.is_intact())")
    stream, why = notebook.next_output()
    assert (stream, "job 1 is suspended: " in why, str(other.job) in why) == ("stderr", True, True)
    finish(other)
    printed, said = notebook.rest()
    assert (printed, said.splitlines()[-1]) == ("42 True\n", "gpuctl: job 1 runs again")

    # Suspended by hand it is frozen, yet it answers, and nothing but a cell brings it back.
    gpud.ok("suspend", "--wait", 1)
    assert notebook.ask("info")["beats"]
    assert notebook.run("print(memory.is_intact())")[0] == "True\n"
    assert driver.results("Restore") == [0, 0]

    # Of cells that were sent together, each asks in its turn.
    notebook.send("import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)")
    notebook.send("print('second')")
    other = gpud.hold("--time", "10m")
    (gpud.folder / "go").touch()
    notebook.rest()
    assert "job 1 is suspended: " in notebook.next_output()[1]
    finish(other)
    assert notebook.rest()[0] == "second\n"

    # A cell that is frozen midway says so, and the kernel can be shut down even then.
    notebook.send(SLEEP)
    notebook.next_output()
    gpud.ok("suspend", "--wait", 1)
    assert "job 1 is suspend" in notebook.next_output()[1]
    notebook.order("shutdown")
    await_nothing_left(gpud)


def test_only_a_kernel_with_one_whole_gpu_is_made_suspendable(gpud, make_driver):
    start_suspending_site(gpud, make_driver)
    for id, options in enumerate((["--share"], ["--no-suspend"]), 1):
        result = gpud.ctl("kernel", "install", *options)
        assert "it keeps its GPUs while it is idle" in result.stderr
        notebook = Notebook(gpud, result.stdout.strip())
        notebook.run("1")
        assert (gpud.job(id)["demand"]["suspendable"], gpud.job(id)["demand"]["idle"]) == (False, None)
        notebook.ask("shutdown")
    assert "after 5m idle it is ended" in gpud.ctl("kernel", "install", "--share", "--idle", "5m").stderr


def test_installing(gpud):
    assert "its demand was not checked" in gpud.ctl("kernel", "install").stderr
    gpud.start("mixed")
    assert "replaced the kernel" in gpud.ctl("kernel", "install").stderr
    assert install(gpud, "-n", "2", "--type", "A100") == "gpud-opt-2gpus-a100"
    specs = json.loads(jupyter(gpud, "list", "--json"))["kernelspecs"]
    assert specs["gpud-opt-2gpus-a100"]["spec"]["display_name"] == "Python (opt, 2 GPUs, A100)"
    assert str(ENV / "bin/python") in specs["gpud-opt-1gpu"]["spec"]["argv"]

    assert_refused(gpud.ctl("kernel", "install", "-n", "9"), 1, "cannot grant 9 GPUs")
    assert_refused(gpud.ctl("kernel", "install", "-n", "2", "--suspendable"), 2, "exactly one GPU")
    assert_refused(gpud.ctl("kernel", "install", "--kernel-name", "../x"), 2, "--kernel-name")
    assert_refused(gpud.ctl("kernel", "install", "--python", "/nowhere"), 2, "--python")
    assert_refused(gpud.ctl("kernel", "install", "--python", "/bin/false"), 1, "no answer")
    assert_refused(gpud.ctl("kernel", "install", "--prefix", gpud.config), 1, "cannot write")

    # Of two active environments, the PATH shows which was activated last.
    bare = gpud.folder / "bare"
    assert gpud.run([sys.executable, "-m", "venv", "--without-pip", bare]).returncode == 0
    both = gpud.env | {"CONDA_PREFIX": str(bare), "PATH": f"{bare}/bin:{ENV}/bin:{gpud.env['PATH']}"}
    assert_refused(gpud.ctl("kernel", "install", env=both), 1, f"{bare}/bin/python -m pip install ipykernel")

    # Another environment of the same name does not take this one's kernel unasked.
    namesake = gpud.folder / "opt"
    os.symlink(ENV, namesake)
    assert_refused(gpud.ctl("kernel", "install", "--python", namesake), 1, "is the kernel of another Python")
    assert install(gpud, "--python", namesake, "--kernel-name", "gpud-opt-1gpu") == "gpud-opt-1gpu"

    jupyter(gpud, "remove", "-y", "gpud-opt-1gpu", "gpud-opt-2gpus-a100")
    assert "gpud-opt" not in jupyter(gpud, "list")
