"""A command that cannot work is refused at once, and one that probably will not is warned of."""

import os
import pwd
import sys
import threading
from contextlib import contextmanager
from socketserver import StreamRequestHandler, ThreadingUnixStreamServer

import msgpack
import pytest

from tests.support.harness import GPUCTL, as_user, assert_refused, finish, need_program, need_root


def executable(gpud, name, content):
    (gpud.folder / name).write_bytes(content)
    (gpud.folder / name).chmod(0o755)
    return f"./{name}"


def test_a_program_on_stdin_is_refused_and_a_loop_keeps_its_input(gpud):
    need_program("bash")
    gpud.start(1)
    for words in ("bash", "bash -se -- a", "python3", "nice -n 3 python -u - x", "env A=1 sh /dev/stdin", "perl"):
        assert_refused(gpud.ctl("submit", "--", *words.split(), input="echo hi\n"), 2, "from stdin")
    assert_refused(gpud.run(["bash", "-c", "gpuctl submit -- bash <(echo true)"]), 2, "pipe of your shell's")
    assert gpud.job(1) is None

    as_hinted = gpud.run(["bash", "-c", 'gpuctl submit -o out -- bash -c "$(cat)"; :'], input="echo hi\n")
    gpud.ok("wait", as_hinted.stdout.strip())
    assert ((gpud.folder / "out").read_text(), as_hinted.stderr) == ("hi\n", "")

    (gpud.folder / "list").write_text("a\nb\n")
    loop = "while read x; do gpuctl submit echo $x; done"
    loops = gpud.run(["bash", "-c", f"{loop} < list; cat list | {loop}"])
    assert (len(loops.stdout.split()), loops.stderr) == (4, "")
    given = gpud.run(["bash", "-c", "gpuctl submit cat < list; echo a | gpuctl submit cat; :"])
    assert given.stderr.count("warning: a submitted job does not get the input") == 2


SCRIPTS = [
    (b"#!/bin/sh\r\ntrue\r\n", 127, "ends in a CR"),
    (b"#!/usr/bin/env sh\r\ntrue\r\n", 127, "ends in a CR"),
    (b"#!/bin/sh -e\r\ntrue\r\n", 127, "ends in a CR"),
    (b"\xef\xbb\xbf#!/bin/sh\ntrue\n", 126, "byte order mark"),
    ("#!/bin/sh\ntrue\n".encode("utf-16"), 126, "byte order mark"),
    (b"#!/no/such/python\n", 127, "'/no/such/python', was not found"),
    (b"#!/usr/bin/env no-such-python\n", 127, "'no-such-python', was not found"),
    (b"#!/usr/bin/env sh -e\n", 127, "env -S sh -e"),
    (b"#!/etc/passwd\n", 126, "cannot be executed"),
]


def test_a_script_that_cannot_start_is_refused_before_its_wait(gpud):
    gpud.start(1).hold()
    for content, status, words in SCRIPTS:
        script = executable(gpud, "script", content)
        assert_refused(gpud.ctl("submit", script), status, words)
        assert_refused(gpud.ctl("run", "--max-wait", 0, script), status, words)
    for content in (b"#! /bin/sh -e\necho ok\n", b"#!/usr/bin/env -S sh -e\r\necho ok\n", b"#!\necho ok\n"):
        result = gpud.ctl("run", "-n0", executable(gpud, "script", content))
        assert (result.stdout, result.stderr) == ("ok\n", "")
    script = executable(gpud, "script", b"#!/bin/sh\r\ntrue\r\n")
    for words in (["sh", script], ["nice", script], ["--after", 1, script]):
        assert "warning: ./script has Windows line ends" in gpud.ctl("submit", *words).stderr


def test_a_file_with_characters_that_only_look_right_is_refused(gpud):
    gpud.start(1)
    for line, words in [
        ("echo\u00a0a".encode(), "U+00A0 (no-break space)"),
        ("echo\u00a0a".encode("latin-1"), "U+00A0"),
        ("echo a\u200b".encode(), "zero width space"),
        ("echo \u201ca b\u201d".encode(), "quotation mark"),
        ("echo \u2013lr 1".encode(), "en dash"),
        (b"echo a\x0c", "control character"),
    ]:
        result = gpud.ctl("submit", "--file", executable(gpud, "jobs", b"true\n" + line + b"\n"))
        assert_refused(result, 2, "line 2", words)
    meant = "echo\t'a\u00a0b' \"\u201cc\u201d\" it\u2019s 1\u20132 # \u201cwhy\u201d\u00a0\n"
    gpud.ok("wait", gpud.submit("-o", "out", "--file", executable(gpud, "jobs", meant.encode())))
    assert (gpud.folder / "out").read_text() == "a\u00a0b \u201cc\u201d it\u2019s 1\u20132\n"


def test_a_huge_file_is_refused_within_little_memory(gpud):
    capped = ["sh", "-c", 'ulimit -v 300000; exec "$@"', "sh", GPUCTL, "submit", "--file"]
    for data, words in [
        (b"true\n" * 6_000_000, "limit of 1000000 lines"),
        (b":\r" * 8_000_000, "limit of 1000000 lines"),
        (b"".join(b"echo %s\n" % os.urandom(10_000).hex().encode() for _ in range(500)), "even when compressed"),
    ]:
        (gpud.folder / "jobs").write_bytes(data)
        assert_refused(gpud.run([*capped, "jobs"]), 2, words)
    assert_refused(gpud.run(["sh", "-c", 'yes true | "$@"', "sh", *capped, "-"]), 2, "limit of 1000000 lines")
    assert_refused(
        gpud.run(["prlimit", "--as=1000000000", GPUCTL, "submit", "--file", "/dev/zero"]), 2, "limit of 256M"
    )
    (gpud.folder / "jobs").write_bytes((b"echo " + b"x" * 100_000 + b"\n") * 300)
    gpud.start(1).hold()
    assert gpud.job(int(gpud.run([*capped, "jobs"]).stdout))["tasks"]["total"] == 300


def test_a_keeper_unpacks_only_its_own_line(gpud):
    code = """
import resource, zlib
from gpuctl.runner import work
stream = zlib.compressobj(1)
lines = b"".join(stream.compress(b"echo %d " % n + b"x" * 100_000 + b"\\0") for n in range(1000))
payload = {"shell": b"sh", "lines": lines + stream.compress(b"last") + stream.flush()}
resource.setrlimit(resource.RLIMIT_DATA, (60 << 20,) * 2)
for task in (0, 2, 3, 999, 1000):
    print(work.arguments({"task": task}, payload)[2].rstrip(b"x").decode())
"""
    assert gpud.run([sys.executable, "-c", code]).stdout == "echo 0 \necho 2 \necho 3 \necho 999 \nlast\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--array 0-2 -o out-%a.log true", "%a in --output"),
        ("--array 0-2 echo {task_id}", "{task_id} in the command"),
        ("./accelerate launch --multi_gpu train.py", "--main_process_port $GPUD_PORT"),
        ("./deepspeed train.py", "--master_port $GPUD_PORT"),
    ],
)
def test_a_doubtful_job_is_queued_with_a_warning(gpud, arguments, words):
    for launcher in ("accelerate", "deepspeed"):
        executable(gpud, launcher, b"#!/bin/sh\n")
    result = gpud.start(1).ctl("submit", *arguments.split())
    assert (result.returncode, result.stdout) == (0, "1\n")
    assert words in result.stderr


@contextmanager
def warning_daemon(gpud):
    """The real daemon, behind a relay that adds warnings to its answers."""

    class Relay(StreamRequestHandler):
        def handle(self):
            request = msgpack.unpackb(self.rfile.read(int.from_bytes(self.rfile.read(4), "big")))
            reply = gpud.call(request.pop("verb"), **request)
            if "state" in reply.get("ok", {}):
                reply["ok"]["warnings"] = ["there is no mail program"] * 2
            body = msgpack.packb(reply)
            self.wfile.write(len(body).to_bytes(4, "big") + body)

    with ThreadingUnixStreamServer(str(gpud.folder / "relay"), Relay) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield gpud.env | {"GPUD_SOCKET": str(gpud.folder / "relay")}
        server.shutdown()


def test_the_daemons_warnings_are_printed_once(gpud):
    said = "gpuctl: warning: there is no mail program\n"
    with warning_daemon(gpud.start(1)) as env:
        assert gpud.ctl("submit", "true", env=env).stderr == said
        gpud.await_state(1, "done")
        assert gpud.ctl("retry", 1, env=env).stderr == said
        # The relay hangs up after each answer, so this one asks again and again, as after restarts.
        gpud.hold()
        assert gpud.ctl("run", "--max-wait", "0.5s", "true", env=env).stderr.count(said) == 1


def test_sudo_with_the_users_home_leaves_nothing_of_roots_there(gpud):
    need_root()
    home = gpud.folder / "alice"
    home.mkdir()
    os.chown(home, 64001, 64001)
    env = gpud.env | {"HOME": str(home), "XDG_STATE_HOME": ""}
    held = gpud.start(1, socket_mode="0666").hold()
    roots = gpud.submit("true", env=env)
    assert gpud.job(roots)["log"].startswith(f"{pwd.getpwuid(0).pw_dir}/.local/state/")
    gpud.ok("cancel", roots)  # the test must not write in root's home
    finish(held)
    assert gpud.await_state(gpud.submit("true", user=as_user(64001), env=env), "done")
    assert {path.stat().st_uid for path in home.rglob("*")} == {64001}

    os.chown(home / ".local/state/gpud/logs", 0, 0)
    assert "sudo chown" in gpud.ctl("submit", "true", user=as_user(64001), env=env).stderr


def test_a_log_that_cannot_be_one_is_refused(gpud):
    (gpud.folder / "train.py").touch()
    for output, words in (
        (".", "folder"),
        ("new/", "folder"),
        ("train.py/log", "is a file"),
        ("train.py", "own script"),
    ):
        assert_refused(gpud.ctl("submit", "-o", output, sys.executable, "./train.py"), 2, words)


def test_a_file_that_was_written_as_a_script(gpud):
    loop = gpud.ctl("submit", "--file", "-", input="for n in 1 2; do\necho $n\ndone\n")
    assert_refused(loop, 2, "line 1", "whole command")
    assert ")" not in loop.stderr
    said = gpud.start(1).ctl("submit", "--file", "-", input="cd /tmp && true\nexport LR=1\ntrue\n").stderr
    assert "warning: line 2 of - is a task of its own" in said
