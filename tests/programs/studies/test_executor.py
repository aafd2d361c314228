"""What of `gpuctl.Executor` needs IPython, or is too slow for `make test`."""

import inspect
import shutil
import signal

import pytest

import gpuctl
from tests.programs.studies.support import ENV, GPUS, output, python, save_recipe, start
from tests.support.harness import PATIENCE, finish, until

pytestmark = pytest.mark.programs


def test_a_notebooks_function_has_its_source_in_the_job(gpud):
    python(
        gpud.start(1),
        r"""
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        shell.run_cell("import gpuctl\nLIMIT = 3\ndef check(number):\n    assert number < LIMIT, 'too large'")
        shell.run_cell("with gpuctl.Executor() as executor:\n    error = executor.submit(check, 4).exception()")
        error = shell.user_ns["error"]
        assert error.args == ("too large",)
        assert "assert number < LIMIT" in str(error.__cause__), error.__cause__
        """,
    )


def test_a_thousand_futures_need_one_thread(gpud):
    held = gpud.start(1).hold()
    python(
        gpud,
        """
        import concurrent.futures, threading, gpuctl

        executor = gpuctl.Executor()
        futures = [executor.submit(pow, number, 2) for number in range(1100)]
        assert threading.active_count() == 2
        executor.shutdown(cancel_futures=True)
        assert all(future.cancelled() for future in concurrent.futures.as_completed(futures, timeout=0))
        """,
    )
    finish(held)
    assert gpud.listing()["jobs"] == []


def test_jobs_are_cancelled_even_if_the_caller_ends_while_the_daemon_is_away(gpud):
    process = start(gpud.start(GPUS), save_recipe(gpud, "Optuna"))
    gpud.kill()
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE) == -signal.SIGINT
    assert "the jobs will be cancelled when it is back" in output(gpud)
    gpud.start()
    until(lambda: not gpud.listing()["jobs"], "the guard")
    assert {gpud.job(id)["state"] for id in (1, 2)} == {"cancelled"}


@pytest.mark.parametrize(("tool", "number"), [("Hydra", signal.SIGTERM), ("Snakemake", signal.SIGKILL)])
def test_a_killed_tool_leaves_no_job_behind(gpud, tool, number):
    start(gpud.start(GPUS), save_recipe(gpud, tool)).send_signal(number)
    until(lambda: not gpud.listing()["jobs"], "the jobs to be cancelled")


def test_futures_fail_if_the_daemon_comes_back_without_its_state(gpud):
    process = start(gpud.start(GPUS), save_recipe(gpud, "Hydra"))
    until(lambda: "#3" in output(gpud))
    gpud.kill()
    shutil.rmtree(gpud.state)
    gpud.start()
    assert process.wait(PATIENCE) == 1
    assert "job 4 was lost: gpud no longer knows it" in output(gpud)


def test_hydra_has_each_of_the_executors_keywords(gpud):
    save_recipe(gpud, "Hydra")
    shown = gpud.run([ENV / "bin/python", "app.py", "hydra/launcher=gpud", "--cfg", "hydra", "-p", "hydra.launcher"])
    settings = {line.partition(":")[0] for line in shown.stdout.splitlines() if line[0] not in "#_"}
    assert settings == set(inspect.signature(gpuctl.Executor).parameters) - {"chdir"}
