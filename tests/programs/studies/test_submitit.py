"""The submitit plug-in, beyond its recipe."""

import textwrap

import pytest

from tests.programs.studies.support import python
from tests.support.harness import until

pytestmark = pytest.mark.programs

PRELUDE = """
import os, signal, subprocess, sys, time, submitit
executor = submitit.AutoExecutor("logs/%j", cluster="gpud", gpud_max_num_timeout=2)

def until(condition):
    while not condition():
        time.sleep(0.02)

class Counter:
    def __call__(self, saves, enough):
        print("began after", saves)
        if saves < enough:
            time.sleep(600)
        return saves

    def checkpoint(self, saves, enough):
        return submitit.helpers.DelayedSubmission(self, saves + 1, enough)
"""


def with_executor(gpud, script):
    return python(gpud, PRELUDE + textwrap.dedent(script))


def test_parameters_tasks_and_the_job_environment(gpud):
    with_executor(
        gpud.start(2),
        """
        def facts():
            env = submitit.JobEnvironment()
            print("rank", env.global_rank)
            variables = os.environ["OMP_NUM_THREADS"], os.environ["A"]
            return env.cluster, env.job_id, env.local_rank, env.num_tasks, *variables

        executor.update_parameters(gpus_per_node=2, tasks_per_node=2, cpus_per_task=1, mem_gb=0.5, name="ranks")
        executor.update_parameters(gpud_setup=["export A=set"], gpud_gpu_mem="1G", slurm_partition="ignored")
        job = executor.submit(facts)
        assert job.results() == [("gpud", "1", rank, 2, "1", "set") for rank in (0, 1)], job.results()
        assert "rank 1" in job.task(1).stdout() and "rank 1" not in job.task(0).stdout()

        for wrong, why in ({"nodes": 2}, "one machine"), ({"gpud_colour": 1}, "Unknown argument 'colour'"):
            try:
                executor.update_parameters(**wrong)
            except Exception as error:
                assert why in str(error)
            else:
                sys.exit(f"{wrong} was taken")
        """,
    )
    demand = gpud.job(1)["demand"]
    assert (demand["gpus"], demand["cpus"], demand["ram"], demand["gpu_mem"]) == (2, 2, 1 << 29, 1 << 30)
    assert "rank 0" in gpud.ok("logs", 1)


def test_a_task_that_fails_ends_the_others(gpud):
    with_executor(
        gpud.start(1),
        """
        executor.update_parameters(tasks_per_node=2)
        job = executor.submit(lambda: 1 / 0 if submitit.JobEnvironment().global_rank else time.sleep(600))
        assert "ZeroDivisionError" in str(job.task(1).exception())
        assert "task 1 has failed" in str(job.exception())
        """,
    )
    assert gpud.await_state(1, "failed")["exit_code"] == 1


def test_cancel_death_and_retry_in_an_array(gpud):
    with_executor(
        gpud.start(2),
        """
        def trial(number):
            if number == 1 and not os.path.exists("mended"):
                os.kill(os.getpid(), signal.SIGKILL)
            print("ready")
            time.sleep(0 if number == 1 else 600)
            return submitit.JobEnvironment().job_id

        executor.update_parameters(gpud_array_parallelism=1)
        running, dying, waiting = executor.map_array(trial, range(3))
        until(lambda: "ready" in (running.stdout() or ""))
        assert [job.state for job in (running, dying, waiting)] == ["RUNNING", "PENDING", "PENDING"]
        waiting.cancel()
        running.cancel()
        assert "state: CANCELLED" in str(waiting.exception()) and "state: CANCELLED" in str(running.exception())
        assert "state: FAILED" in str(dying.exception())
        assert dying.get_info()["Reason"] == "killed by SIGKILL"

        open("mended", "w").close()
        subprocess.run("gpuctl wait $(gpuctl retry 1.1)", shell=True, check=True)
        assert dying.result() == "1_1"
        """,
    )


def test_at_the_time_limit_only_what_can_save_goes_on(gpud):
    with_executor(
        gpud.start(3),
        """
        executor.update_parameters(gpud_time="4s", gpud_signal_delay_s=1)
        plain = executor.submit(time.sleep, 600)
        twice, for_ever = executor.map_array(Counter(), [0, 0], [2, 99])
        assert twice.result() == 2
        assert [line[-1] for line in twice.stdout().splitlines() if line.startswith("began")] == ["0", "1", "2"]
        assert "timed-out too many times" in str(for_ever.exception())
        assert "state: TIMEOUT" in str(plain.exception())
        """,
    )
    until(lambda: not gpud.listing()["jobs"], "every part to end")


def test_a_preempted_job_goes_on_from_its_checkpoint(gpud):
    with_executor(
        gpud.start(1),
        """
        executor.update_parameters(gpud_preemptible=True)
        job = executor.submit(Counter(), 0, 1)
        until(lambda: "began" in (job.stdout() or ""))
        subprocess.run(["gpuctl", "run", "true"], check=True)
        assert job.result() == 1
        """,
    )
    assert gpud.job(1)["attempt"] == 2


def test_jobs_outlive_a_program_that_ends_by_itself(gpud):
    with_executor(gpud.start(1), "executor.submit(time.sleep, 600)")
    gpud.await_state(1, "running")


def test_those_who_do_not_ask_for_gpud_see_no_change(gpud):
    python(
        gpud.start(1),
        """
        import os, shutil, sys, warnings, hydra, submitit

        os.environ["PATH"] = os.getcwd()
        assert submitit.AutoExecutor.which() == "local"
        shutil.copy("/bin/true", "srun")
        executor = submitit.AutoExecutor("logs")
        warnings.simplefilter("ignore")
        executor.update_parameters(array_parallelism=3, time=7, signal_delay_s=5, gpud_share=True)
        assert executor.cluster == "slurm"
        assert executor.parameters == {"array_parallelism": 3, "time": 7, "signal_delay_s": 5}

        with hydra.initialize(version_base=None):
            assert "Basic" in hydra.compose(return_hydra_config=True).hydra.launcher._target_
        assert "hydra_plugins.gpud_launcher" in sys.modules
        assert [name for name in sys.modules if name.startswith("gpuctl.") and ".plugins" not in name] == []
        """,
    )
