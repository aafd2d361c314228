"""`request` binds to the calling script: the lease ends when the script does, and not before."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.harness import GPUCTL, assert_refused, finish, line_from, need_program
from tests.support.relay import Relay

FORMS = [
    "G=$(gpuctl request)",
    "G=`gpuctl request`",
    "G=$(gpuctl request 2>/dev/null)",
    "G=$(gpuctl request | tr , ' ')",
    "G=$(timeout 9 gpuctl request || exit 1)",
    "G=$(echo $(env X=1 nice gpuctl request | cat | cat))",
    "G=$(sh -c 'gpuctl request 2>&1 | cat')",
    "G=$(./helper)",
    "G=$(./helper | cat)",
    "pick() { g=$(gpuctl request); echo $g; }; G=$(pick)",
    "pick() { g=$(gpuctl request); echo $g; }; G=$(pick | cat)",
    "gpuctl request > file; G=$(cat file)",
    "(cd .; timeout 9 gpuctl request > file; :); G=$(cat file)",
    "gpuctl request | tee file > /dev/null; G=$(cat file)",
    "{ gpuctl request > file; :; } & wait; G=$(cat file)",
]
BASH_FORMS = ["read G < <(gpuctl request)", "read G < <(gpuctl request | cat; :)", "G=$(cat <(gpuctl request))"]


def script(gpud, shell, text, name="script"):
    need_program(shell)
    file = gpud.folder / name
    file.write_text(f"#!/usr/bin/env {shell}\n{text}\n")
    file.chmod(0o755)
    return file


def start(gpud, shell, text):
    """The script goes on past each `read go` when it is sent a line."""
    return gpud.popen([script(gpud, shell, text)], stdin=subprocess.PIPE)


def go(process):
    process.stdin.write("\n")
    process.stdin.flush()


@pytest.mark.parametrize("shell", ["bash", "dash"])
def test_the_script_holds_the_lease_in_every_form(gpud, shell):
    gpud.start(1)
    script(gpud, shell, "gpuctl request\nexit", "helper")
    for number, form in enumerate(FORMS + (BASH_FORMS if shell == "bash" else [])):
        id = 2 * number + 1
        running = start(gpud, shell, f'{form}\necho "got $G"\nread go')
        assert line_from(running.stdout) == "got 0", form
        assert (gpud.job(id)["pid"], gpud.job(id)["state"]) == (running.pid, "running"), form
        assert gpud.ctl("run", "--max-wait", "0", "true").returncode == 75, form
        go(running)
        gpud.await_state(id, "done")
        gpud.await_gpus("free")


@pytest.mark.parametrize("shell", ["bash", "dash"])
@pytest.mark.parametrize("ending", ["gpuctl release || echo failed", ":"])
def test_parallel_background_functions(gpud, shell, ending):
    text = f"""
    work() {{
        G=$(gpuctl request) || exit
        mkdir gpu-$G || echo double-booked
        sleep 0.2
        rmdir gpu-$G
        {ending}
        echo done
    }}
    work & work & work & work & work & work &
    wait
    """
    result = gpud.start(2).run([script(gpud, shell, text)])
    assert result.stdout == "done\n" * 6
    gpud.await_gpus("free", "free")


@pytest.mark.parametrize("shell", ["bash", "dash"])
@pytest.mark.parametrize("ask", ["G=$(gpuctl request)", "gpuctl request > file"])
def test_a_background_function_keeps_its_lease_after_the_script_exits(gpud, shell, ask):
    os.mkfifo(gpud.folder / "fifo")
    running = start(gpud.start(1), shell, f"work() {{ {ask}; echo got; read x < fifo; }}\nwork &\nread go")
    line_from(running.stdout)
    go(running)
    running.wait()
    assert gpud.ctl("run", "--max-wait", "0", "true").returncode == 75
    (gpud.folder / "fifo").write_text("\n")
    gpud.await_state(1, "done")


def test_a_script_whose_output_is_captured_is_still_the_holder(gpud):
    script(gpud.start(1), "bash", "G=$(gpuctl request); echo $G", "inner")
    outer = start(gpud, "bash", "out=$(./inner); echo $out; read go")
    assert line_from(outer.stdout) == "0"
    gpud.await_state(1, "done")


def test_a_program_that_only_collects_a_scripts_output_holds_nothing(gpud):
    assert gpud.start(1).run(["sh", "-c", "gpuctl request; true"]).stdout == "0\n"
    gpud.await_state(1, "done")


@pytest.mark.parametrize("call", ["['gpuctl', 'request']", "'gpuctl request', shell=True"])
def test_a_python_program_can_hold_a_lease(gpud, call):
    code = f"import subprocess; print(int(subprocess.check_output({call})), flush=True); input()"
    program = gpud.start(1).popen([sys.executable, "-c", code], stdin=subprocess.PIPE)
    assert line_from(program.stdout) == "0"
    assert gpud.job(1)["pid"] == program.pid
    program.kill()
    gpud.await_state(1, "done")


def test_pid_names_the_holder(gpud):
    holder = gpud.start(2).popen(["sleep", "600"])
    assert gpud.ok("request", "-n", "2", "--pid", holder.pid) == "0,1\n"
    gpud.kill()
    assert gpud.start().states() == ["leased", "leased"]
    holder.kill()
    gpud.await_gpus("free", "free")
    holder.wait()
    assert_refused(gpud.ctl("request", "--pid", holder.pid), 1, "no such process")


def test_release(gpud):
    text = """
    A=$(gpuctl request -n 3); B=$(gpuctl request)
    gpuctl release
    gpuctl release 1 && gpuctl ls --free
    gpuctl release 1
    gpuctl release 0,2 && gpuctl ls --free
    sh -c 'gpuctl release; :'
    gpuctl release && gpuctl ls --free
    """
    result = gpud.start(4).run([script(gpud, "bash", text)])
    assert result.stdout == "1\n0,1,2\n0,1,2,3\n"
    assert result.stderr.splitlines()[::2] == [
        "gpuctl: cannot tell which lease to release: this script holds job 1 (GPU 0,1,2), job 2 (GPU 3)",
        "gpuctl: cannot release GPU 1: this script does not hold it",
        "gpuctl: cannot release: this script holds no lease",
    ]


def test_release_of_an_empty_variable_gives_back_nothing(gpud):
    result = gpud.start(1).run(["sh", "-c", 'G=$(gpuctl request); gpuctl release "$UNSET"; gpuctl ls --free; :'])
    assert (result.stdout, result.stderr.startswith("gpuctl: cannot")) == ("", True)


def test_a_run_cannot_be_released(gpud):
    held = gpud.start(1).hold()
    assert_refused(gpud.ctl("release", "--job", 1), 1, "gpuctl cancel 1")
    finish(held)


@pytest.mark.parametrize("how", ["cancel", "time limit"])
def test_a_script_is_never_signalled(gpud, how):
    limit = "--time 0.1s" if how == "time limit" else ""
    running = start(gpud.start(1), "bash", f"gpuctl request --grace 0 {limit}; read go; echo unharmed")
    line_from(running.stdout)
    if how == "cancel":
        assert "lasts until the script ends" in gpud.ctl("cancel", 1).stderr
    gpud.await_state(1, "ending")
    assert gpud.ctl("run", "--max-wait", "0.3s", "true").returncode == 75
    gpud.ok("release", "--job", 1)
    assert gpud.job(1)["state"] == ("cancelled" if how == "cancel" else "timeout")
    assert running.communicate("\n")[0] == "unharmed\n"


def test_a_request_that_gives_up_holds_nothing(gpud):
    held = gpud.start(1).hold()
    running = start(gpud, "bash", "timeout 0.5 gpuctl request; echo $?; gpuctl request --max-wait 0; echo $?; read go")
    assert [line_from(running.stdout), line_from(running.stdout)] == ["124", "75"]
    finish(held)
    assert gpud.states() == ["free"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("restart", [False, True])
def test_an_interrupt_during_the_grant_gives_the_gpus_back(gpud, number, restart):
    holder = gpud.start(1).popen(["sleep", "600"])
    with Relay(gpud, loses="take") as relay:
        waiter = gpud.spawn("request", "--pid", holder.pid, env=relay.env)
        gpud.await_state(1, "running")
        if restart:
            gpud.kill()
        os.killpg(waiter.pid, number)
        assert (waiter.communicate()[0], waiter.returncode) == ("", -number)
        if restart:
            gpud.start()
        gpud.await_state(1, "cancelled")


@pytest.mark.parametrize("gpus", ["", "$B"])
def test_a_release_whose_reply_is_lost_gives_back_no_second_lease(gpud, gpus):
    text = f"""
    A=$(gpuctl request)
    work() {{ B=$(gpuctl request); gpuctl release {gpus}; echo $?; read go < fifo; }}
    work &
    wait
    """
    os.mkfifo(gpud.folder / "fifo")
    with Relay(gpud.start(2), loses="release", hang_up=True) as relay:
        running = gpud.popen([script(gpud, "bash", text)], env=relay.env)
        assert line_from(running.stdout) == "0"
        assert relay.lost
    assert [gpud.job(id)["state"] for id in (1, 2)] == ["running", "done"]


@pytest.mark.parametrize("shell", ["bash", "dash"])
def test_a_background_function_cannot_release_its_callers_lease_by_mistake(gpud, shell):
    text = """
    G=$(gpuctl request)
    work() { gpuctl release; echo $?; }
    work &
    wait
    said=$(gpuctl release 2>&1; echo $?)
    echo $said
    """
    assert gpud.start(1).run([script(gpud, shell, text)]).stdout == "1\n0\n"


def test_a_script_that_asks_again_does_not_deadlock_with_a_big_waiter(gpud):
    running = start(gpud.start(2), "bash", "gpuctl request; read go; gpuctl request; gpuctl request --max-wait 0")
    line_from(running.stdout)
    big = gpud.queue("-n", 2, "true")
    output, said = running.communicate("\n")
    assert (output, said.count("(its own script)"), big.wait()) == ("1\n", 2, 0)


def test_a_script_may_wait_for_a_gpu_that_it_hands_to_the_background(gpud):
    text = "for i in 1 2 3; do G=$(gpuctl request); { sleep 0.2; echo $G; gpuctl release $G; } & done; wait"
    assert gpud.start(1).run([script(gpud, "bash", text)]).stdout == "0\n" * 3


def test_an_orphan_has_nobody_to_hold_its_lease(gpud):
    os.mkfifo(gpud.folder / "fifo")
    orphan = gpud.start(1).popen(["sh", "-c", "(read go < fifo; exec gpuctl request) &"])
    orphan.wait()
    (gpud.folder / "fifo").write_text("\n")
    assert "cannot tell which process should hold" in orphan.communicate()[1]
    assert gpud.job(1) is None


def test_a_request_with_no_stdout_is_refused(gpud):
    assert_refused(gpud.start(1).run(["sh", "-c", "gpuctl request >&-; exit $?"]), 1, "stdout is closed")
    assert gpud.job(1) is None


def test_numbers_that_nobody_reads_are_given_back(gpud):
    holder = gpud.start(1).popen(["sleep", "600"])
    reader, writer = os.pipe()
    os.close(reader)
    assert gpud.run([GPUCTL, "request", "--pid", str(holder.pid)], stdout=writer).returncode == 1
    os.close(writer)
    assert gpud.states() == ["free"]


def test_a_script_can_release_the_uuids_that_request_printed(gpud):
    script = "G=$(gpuctl request) && echo $G && gpuctl release $G && gpuctl run --max-wait 10s true; exit"
    result = gpud.start("mig").run(["sh", "-c", script])
    assert (result.returncode, result.stdout[:4]) == (0, "GPU-"), result.stderr


def test_release_as_the_last_command_of_a_shell_that_execs_it(gpud):
    need_program("bash")
    gpud.start(2)
    for text in ("G=$(gpuctl request); gpuctl release $G", "G=$(gpuctl request); exec gpuctl release"):
        result = gpud.run(["bash", "-c", text])
        assert (result.returncode, result.stderr) == (0, "")
