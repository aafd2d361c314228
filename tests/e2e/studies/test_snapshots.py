"""`submit --snapshot`, with a real daemon. tests/client/snapshots has the many kinds of command and tree."""

import os
import shutil
from pathlib import Path

import pytest

from tests.client.snapshots.project import Project
from tests.support.harness import Gpud, assert_refused

TRAIN = """import pathlib, sys, model
pathlib.Path(__file__).with_name(f"{sys.argv[1]}.log").write_text(model.WORD + open(sys.argv[2]).read())
"""
RUN = '#!/bin/sh\npython train.py "$@"'
FILES = {"train.py": TRAIN, "model.py": "WORD = 'as '", "a b.yaml": "submitted", "run.sh": RUN}


@pytest.fixture
def project(gpud):
    project = Project(gpud.folder, FILES)
    gpud.start(2)
    return project


def snapshot_of(gpud, id):
    return Path(gpud.job(id)["snapshot"])


def test_jobs_and_their_retries_run_the_code_as_it_was_submitted(gpud, project):
    def submit(*arguments, **options):
        return gpud.submit("--snapshot", "--hold", *arguments, cwd=project.root, **options)

    def outputs():
        return {path.stem: path.read_text() for path in project.root.glob("*.log")}

    grid = submit("--param", "n=0-1", "--param", "conf=a b", "--", "sh", "-c", "bash run.sh {n} {conf}.yaml")
    lines = submit("--file", "-", input="sh run.sh line 'a b.yaml'\n")
    single = submit("--", "python", "train.py", "single", "a b.yaml")
    project.write({"job.sbatch": '#!/bin/bash\n#SBATCH --gpus=1\nsrun ./run.sh "$1" "a b.yaml"\n'})
    script = submit("--script", "job.sbatch", "script")
    project.spoil([*FILES, "job.sbatch"])
    for id in (grid, lines, single, script):
        gpud.ok("update", id, "--unhold")
    gpud.ok("wait", grid, lines, single, script)
    assert outputs() == dict.fromkeys(["0", "1", "line", "single", "script"], "as submitted")
    assert len({snapshot_of(gpud, id) for id in (grid, lines, single)}) == 1

    project.delete("single.log")
    gpud.ok("wait", gpud.ok("retry", single).strip())
    assert outputs()["single"] == "as submitted"
    project.write(FILES | {"a b.yaml": "mended"})
    gpud.ok("wait", gpud.ok("retry", single, "--snapshot").strip())
    assert outputs()["single"] == "as mended"

    refused = gpud.ctl("submit", "--snapshot", "--", "python", "-I", "train.py", cwd=project.root)
    assert_refused(refused, 1, "`python -I` runs the live code")


def test_a_copy_stays_while_any_daemon_may_need_it_and_what_a_job_wrote_stays_for_good(gpud, project):
    def submit(daemon, version, *arguments):
        project.write({"model.py": f"WORD = '{version}'"})
        id = daemon.submit("--snapshot", *arguments, cwd=project.root)
        return id, snapshot_of(daemon, id)

    (gpud.folder / "other").mkdir()
    other = Gpud(gpud.folder / "other")
    other.env["XDG_STATE_HOME"] = gpud.env["XDG_STATE_HOME"]
    try:
        _, of_other = submit(other.start(1), 0, "--hold", "true")
    finally:
        other.close()
    write = 'echo new > "$GPUD_SNAPSHOT/files/result.txt"; rm "$GPUD_SNAPSHOT/files/model.py"; echo new > "$_"'
    writer, written = submit(gpud, 1, "bash", "-c", write)
    gpud.ok("wait", writer)
    # A daemon with no record of a job is like one whose job ended over a week ago.
    gpud.stop()
    shutil.rmtree(gpud.state)
    gpud.start()
    _, of_waiting = submit(gpud, 2, "--hold", "--array", "0-9", "true")
    ended, of_ended = submit(gpud, 3, "true")
    gpud.ok("wait", ended)
    for claim in written.parent.glob("*/claims/*"):
        os.utime(claim, (0, 0))

    said = gpud.ctl("submit", "--snapshot", "true", cwd=project.root).stderr
    assert [path.exists() for path in (of_other, written, of_waiting, of_ended)] == [True, False, True, True]
    (kept,) = written.parent.glob("written-by-jobs-*")
    assert f"is kept in {kept}" in said
    assert sorted(path.name for path in kept.rglob("*")) == ["files", "model.py", "result.txt"]
    assert (of_waiting / "files/train.py").read_text() == TRAIN


def test_a_copy_that_a_power_cut_has_emptied_is_not_run(gpud, project):
    whole, emptied = (
        gpud.submit("--snapshot", "--hold", "sh", "run.sh", n, "a b.yaml", cwd=project.root) for n in "12"
    )
    copy = snapshot_of(gpud, whole)
    os.utime(copy / "manifest", (0, 0))  # from before this boot
    gpud.ok("update", whole, "--unhold")
    gpud.ok("wait", whole)
    (copy / "files/train.py").chmod(0o644)
    (copy / "files/train.py").write_text("")
    gpud.ok("update", emptied, "--unhold")
    assert "damaged" in gpud.await_state(emptied, "failed")["reason"]
