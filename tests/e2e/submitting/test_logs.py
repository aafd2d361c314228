"""`logs` and `attach`."""

import os
import subprocess

import pexpect
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuctl.client import logfile
from gpuctl.protocol import syscalls
from tests.support.harness import GPUCTL, PATIENCE, assert_refused, finish, line_from, need_program, until


def test_following_passes_every_byte_and_ends_with_the_job(gpud):
    held = gpud.start(1).hold()
    id = gpud.gated(script=r"printf '1%%\r2%%\r\377\0\n'; trap 'printf last' EXIT")
    follower = gpud.spawn("logs", "-f", id, text=False)
    assert "no log yet" in gpud.ctl("logs", id).stderr
    finish(held)
    assert follower.stdout.readline() == b"1%\r2%\r\xff\0\n"
    gpud.kill()
    gpud.start().open_gate(id)
    assert (follower.stdout.read(), follower.wait()) == (b"attempt 1\nlast", 0)


def test_gigabytes_with_no_newline_in_little_memory(gpud):
    id = gpud.start(1).gated("-o", "out", script="truncate -s 2G out")
    limited = ["sh", "-c", 'ulimit -v 300000; "$@" | wc -c', "sh", GPUCTL, "logs"]
    follower = gpud.popen([*limited, "-f", str(id)])
    until(lambda: (gpud.folder / "out").exists() and (gpud.folder / "out").stat().st_size > 2 << 30)
    gpud.open_gate(id)
    assert follower.communicate() == (f"{(2 << 30) + len('attempt 1 ')}\n", "")
    assert gpud.run([*limited, "--tail", "3", str(id)]).stdout == f"{(2 << 30) + 10}\n"


def test_a_log_that_is_emptied_is_followed_from_its_new_start(gpud):
    id = gpud.start(1).gated("-o", "out", script="seq 5")
    gpud.await_log(id, "attempt 1")
    follower = gpud.spawn("attach", id)
    assert line_from(follower.stdout) == "1"
    tail = gpud.spawn("logs", "-f", "--tail", 2, id)
    assert [line_from(tail.stdout), line_from(tail.stdout)] == ["5", "attempt 1"]
    (gpud.folder / "out").write_text("new\n")
    assert line_from(tail.stdout) == "new"


@given(st.lists(st.sampled_from([b"a", b"\n", b"\r"])).map(b"".join), st.integers(0, 5), st.integers(1, 4))
def test_the_last_lines_are_those_of_tail(data, lines, block):
    with pytest.MonkeyPatch.context() as patch, open(syscalls.memfd_create("log"), "w+b", buffering=0) as log:
        patch.setattr(logfile, "BLOCK", block)
        log.write(data)
        start = logfile.start_of_last(log, lines)
    assert data[start:] == subprocess.run(["tail", f"-n{lines}"], input=data, capture_output=True).stdout


def test_following_a_sweep_goes_through_its_tasks(gpud):
    id = gpud.start(2).submit("--array", "0-4", "echo", "{task}")
    assert gpud.ok("logs", "-f", id) == "".join(f"==> 1.{task} <==\n{task}\n" for task in range(5))


def test_only_a_submitted_job_has_a_log(gpud):
    gpud.start(1).ok("run", "true")
    assert_refused(gpud.ctl("logs", 1), 1, "gpuctl submit")
    gpud.ok("wait", gpud.submit("-o", "/dev/null", "true"))
    assert_refused(gpud.ctl("logs", 2), 1, "not a regular file")


def attach(gpud, id):
    env = gpud.env | {"TERM": "xterm"}
    return pexpect.spawn(GPUCTL, ["attach", str(id)], env=env, encoding="utf-8", timeout=PATIENCE, dimensions=(31, 99))


@pytest.mark.usefixtures("both_ways")
def test_attach_type_detach_and_interrupt(gpud):
    need_program("tmux")
    script = """trap 'exit 7' INT; echo name?; read name; until [ "$(stty size)" = '30 99' ]; do sleep 0.02; done
    echo "hello $name"; read more"""
    id = gpud.start(1).submit("--tty", "sh", "-c", script)
    first = attach(gpud, id)
    first.expect_exact("name?")
    first.sendline("ada")
    first.expect_exact("hello ada")
    first.send("\x02d")
    first.expect(pexpect.EOF)

    second = attach(gpud, id)
    second.expect_exact("hello ada")
    second.send("\x1a\x03")
    second.expect(pexpect.EOF)
    assert gpud.ctl("wait", id).returncode == 7
    assert gpud.ok("logs", id).split("\n")[:3] == ["name?", "ada", "hello ada"]


def test_the_job_and_its_log_do_not_depend_on_tmux(gpud):
    need_program("tmux")
    id = gpud.start(1).gated("--tty", script="test -t 0 && trap 'seq 200000' EXIT")
    gpud.await_log(id, "attempt 1")
    subprocess.run(
        ["tmux", "-L", gpud.job(id)["access"]["terminal"], "kill-server"], env={"PATH": os.environ["PATH"]}, check=True
    )
    gpud.open_gate(id)
    gpud.ok("wait", id)
    assert gpud.ok("logs", id).split()[2:] == [str(n) for n in range(1, 200001)]
