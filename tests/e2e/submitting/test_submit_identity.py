"""Submitting gives nobody a power that their shell lacks."""

import json
import os

import pytest

from tests.support.harness import GPUCTL, as_user, assert_refused, need_program, need_root

TEAM, ADMINS = 64100, 64101
ALICE, BOB = as_user(64001, TEAM, 64102), as_user(64002, TEAM, ADMINS)


@pytest.fixture
def shared(gpud):
    need_root()
    need_program("setpriv")
    (home := gpud.folder / "home").mkdir(0o700)
    os.chown(home, 64001, 64001)
    return gpud


def start(gpud):
    return gpud.start(1, socket_group=TEAM, admin_group=ADMINS)


def test_a_folder_that_root_cannot_enter(shared):
    # As on NFS with root_squash.
    shared.prefix = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"]
    assert shared.run([*shared.prefix, "ls", "home"]).returncode != 0
    id = start(shared).submit(
        "--chdir", "home", "-o", "out", "sh", "-c", "id -u; id -G; grep CapEff /proc/$$/status", user=ALICE
    )
    shared.ok("wait", id)
    assert shared.ok("logs", id, user=ALICE).split() == ["64001", "64001", "64100", "64102", "CapEff:", "0" * 16]


@pytest.mark.parametrize("output", ["precious", "home/link", "new", "home/dangling", "made/new"])
def test_output_goes_nowhere_that_the_user_may_not_write(shared, output):
    (precious := shared.folder / "precious").write_text("root's")
    (shared.folder / "home/link").symlink_to(precious)
    (shared.folder / "home/dangling").symlink_to(shared.folder / "new")
    before = precious.stat()
    id = start(shared).submit("-o", output, "touch", "home/ran", user=ALICE)
    assert shared.await_state(id, "failed")["reason"] == "cannot write its log: Permission denied"
    assert (precious.stat(), [(shared.folder / name).exists() for name in ("new", "made", "home/ran")]) == (
        before,
        [False] * 3,
    )


def test_log_and_environment_are_the_owners_alone(shared):
    secret = shared.env | {"TOKEN": "hunter2"}
    id = start(shared).submit("--array", "0-1", "-o", "home/hidden{task}", "printenv", "TOKEN", user=ALICE, env=secret)
    shared.ok("wait", id)
    assert shared.ok("logs", f"{id}.1", user=ALICE) == "hunter2\n"
    for user in (BOB, ()):
        for verb in ("logs", "attach", "retry"):
            for which in (id, f"{id}.1"):
                assert_refused(shared.ctl(verb, which, user=user), 1, "belongs to")
    seen = [
        shared.call("show", job=id),
        shared.call("history", tasks=True),
        shared.call("events"),
        shared.log.read_text(),
    ]
    assert not any(word in repr(seen) for word in ("hunter2", "hidden"))
    assert json.loads(shared.ok("show", id, "--json", user=BOB))["log"] is None


def test_history_of_one_job_heeds_mine(shared):
    id = start(shared).submit("-o", "/dev/null", "true", user=ALICE)
    shared.ok("wait", id)
    listed = [json.loads(shared.ok("history", id, "--mine", "--json", user=user))["jobs"] for user in (ALICE, BOB)]
    assert [len(jobs) for jobs in listed] == [1, 0]


def test_not_even_an_admin_gets_the_environment_or_the_errors_in_a_log(shared):
    id = start(shared).submit("-o", "home/log", "sh", "-c", "echo KeyError: $((6 * 7))secret; exit 1", user=ALICE)
    shared.await_state(id, "failed")
    assert "KeyError: 42secret" in shared.ok("show", "last", user=ALICE)
    assert "42secret" not in shared.ok("show", id)
    assert_refused(shared.ctl("show", id, "--env"), 1, "belongs to")
    assert shared.call("newest")["ok"] == {"job": None}


def test_only_an_admin_cancels_by_user(shared):
    id = start(shared).submit("--hold", "-o", "/dev/null", "true", user=BOB)
    own = shared.submit("--hold", "true")
    assert [job["id"] for job in json.loads(shared.ok("ls", "--json", "--user", "64002"))["jobs"]] == [id]
    assert_refused(shared.ctl("cancel", "--user", "64002", user=ALICE), 1, "not yours")
    shared.ok("cancel", "--user", "64002")
    assert [shared.job(each)["state"] for each in (id, own)] == ["cancelled", "held"]


def test_others_cannot_change_a_job_or_be_its_keeper(shared):
    start(shared).hold()
    id = shared.submit("-o", "/dev/null", "true", user=BOB)
    assert_refused(shared.ctl("update", id, "--hold", user=ALICE), 1, "belongs to")
    assert shared.call("cancel_mine", jobs=[id])["ok"]["jobs"] == []
    assert shared.call("begin", job=id, key="", attempt=1, command=os.getpid())["error"]["code"] == "unknown"
    assert shared.job(id)["state"] == "queued"


@pytest.mark.parametrize(
    ("prefix", "words"),
    [
        (["setpriv", "--no-new-privs"], "no_new_privs"),
        (["setpriv", "--bounding-set", "-kill"], "capability"),
        (["unshare", "--mount"], "mount namespace"),
        (["unshare", "--net"], "network namespace"),
    ],
)
def test_a_confined_caller_cannot_have_the_daemon_start_anything(shared, prefix, words):
    start(shared)
    assert_refused(shared.run([*prefix, GPUCTL, "submit", "true"]), 1, words)
    assert_refused(shared.run([*prefix, GPUCTL, "run", "--notify", "end", "true"]), 125, words)
    assert shared.run([*prefix, GPUCTL, "run", "true"]).returncode == 0
    id = shared.submit("--hold", "true")
    assert_refused(shared.run([*prefix, GPUCTL, "show", str(id), "--env"]), 1, words)
