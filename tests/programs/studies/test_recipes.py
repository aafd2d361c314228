"""docs/launchers.md, as it is written."""

import os
import re
import signal

import pytest

from tests.programs.studies.support import GPUS, let_finish, save_recipe, start, trials
from tests.support.harness import PATIENCE, until

pytestmark = pytest.mark.programs

QUICKLY = " --seconds-between-status-checks 1"


def states(gpud):
    return sorted(job["state"] for job in gpud.call("history", tasks=True)["ok"]["jobs"] if not job["tasks"])


def test_submitit(gpud):
    gpud.env["DIVERGES_AT"] = "0.01"
    said = let_finish(gpud, start(gpud.start(GPUS), save_recipe(gpud, "submitit")))
    assert re.findall(r"^1_\d \S+", said, re.M) == ["1_0 1.0", "1_1 Job", "1_2 0.01", "1_3 0.001"]
    assert "FloatingPointError: the loss is NaN at 0.01" in said
    sweep = gpud.await_state(1, "failed")
    assert (sweep["name"], sweep["demand"]["time"], sweep["tasks"]["unsuccessful"]) == ("sweep", 7200, [1])


def test_hydra(gpud):
    said = let_finish(gpud, start(gpud.start(GPUS), save_recipe(gpud, "Hydra")))
    assert "#3 : +lr=0.0001 (job 4)" in said
    assert states(gpud) == ["done"] * 4
    assert (gpud.job(4)["name"], gpud.job(4)["demand"]["time"]) == ("app", 7200)
    (folder,) = gpud.folder.glob("multirun/*/*/3/.hydra")
    assert (folder / "config.yaml").read_text() == "lr: 0.0001\n"
    assert "id: '4'" in (folder / "hydra.yaml").read_text()


def test_hydra_runs_the_other_trials_when_one_fails(gpud):
    gpud.env["DIVERGES_AT"] = "0.01"
    said = let_finish(gpud, start(gpud.start(GPUS), save_recipe(gpud, "Hydra")), status=1)
    assert "#1 failed as job 2: FloatingPointError" in said
    assert "Error executing job with overrides: ['+lr=0.01']" in said
    assert re.search(r'model\.py", line \d+, in train', said), said
    assert states(gpud) == ["done"] * 3 + ["failed"]


@pytest.mark.parametrize(
    ("setting", "why"),
    [("hydra.launcher.gpus=9", "this machine has 2"), ("+hydra.launcher.gpu=1", "no such setting")],
)
def test_hydra_refuses_a_bad_setting_in_two_lines(gpud, setting, why):
    result = gpud.start(GPUS).run(["sh", "-c", f"{save_recipe(gpud, 'Hydra')} {setting}"])
    assert result.returncode == 1
    assert re.match(rf"gpuctl: cannot .*{why}\nhint: ", result.stderr), result.stderr
    assert "Traceback" not in result.stderr


def test_optuna(gpud):
    said = let_finish(gpud, start(gpud.start(GPUS), save_recipe(gpud, "Optuna")))
    loss, lr = re.search(r"^(\S+) \{'lr': (\S+)\}$", said, re.M).groups()
    assert float(loss) == 10 * float(lr)
    assert states(gpud) == ["done"] * 8


def test_snakemake(gpud):
    let_finish(gpud, start(gpud.start(GPUS), save_recipe(gpud, "Snakemake") + QUICKLY))
    assert (gpud.folder / "table.txt").read_text().split() == ["1.0", "0.1", "0.01", "0.001"]
    assert [gpud.job(id)["demand"]["gpus"] for id in range(1, 6)] == [1, 1, 1, 1, 0]


@pytest.mark.parametrize("tool", ["submitit", "Hydra", "Optuna", "Snakemake"])
def test_ctrl_c_leaves_no_job_behind(gpud, tool):
    process = start(gpud.start(GPUS), save_recipe(gpud, tool) + (QUICKLY if tool == "Snakemake" else ""))
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(PATIENCE) != 0
    assert {job["state"] for job in gpud.listing()["jobs"]} <= {"ending"}
    until(lambda: not gpud.listing()["jobs"], "the jobs to end")
    assert set(states(gpud)) == {"cancelled"}
    assert len(trials(gpud)) == GPUS


def test_snakemakes_status_command(gpud):
    def status(id):
        return gpud.run(["smk-gpud-status", str(id)])

    gpud.start(1).await_state(gpud.submit("--time", "0.1s", "sleep", "600"), "timeout")
    assert status(1).stdout == status(99).stdout == "failed\n"
    assert "time limit" in status(1).stderr
    assert (status("one").returncode, "hint:" in status("one").stderr) == (1, True)
    gpud.stop()
    assert status(1).stdout == "running\n"
