"""Mail and webhooks, to servers that the test runs on loopback."""

import email
import email.policy
import json
import os
import queue
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from aiosmtpd.controller import Controller

from tests.support.harness import PATIENCE, as_user, finish, free_port, need_root, until

HOST = os.uname().nodename


class Inbox(queue.Queue):
    async def handle_DATA(self, server, session, envelope):
        self.put((envelope.rcpt_tos, email.message_from_bytes(envelope.content, policy=email.policy.default)))
        return "250 OK"

    def next(self):
        return self.get(timeout=PATIENCE)


@pytest.fixture(autouse=True)
def _no_proxy(gpud):
    gpud.env = {name: value for name, value in gpud.env.items() if not name.lower().endswith("_proxy")}


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture
def inbox(gpud):
    port = free_port()
    server = Controller(Inbox(), hostname="127.0.0.1", port=port, ready_timeout=PATIENCE)
    server.start()
    gpud.settings |= {"smtp": f"127.0.0.1:{port}", "mail_domain": "lab.example"}
    yield server.handler
    server.stop()


@pytest.fixture
def hook():
    """It answers once `go` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            calls.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            calls.go.wait(PATIENCE)
            self.send_response(calls.status)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        calls = Inbox()
        calls.url, calls.status, calls.go = f"http://127.0.0.1:{server.server_port}/secret", 200, threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield calls
        calls.go.set()
        server.shutdown()


def await_event(gpud, id, kind):
    return until(lambda: next((e["text"] for e in gpud.job(id)["events"] if e["kind"] == kind), None), kind)


def test_mail_at_the_start_and_the_end(gpud, inbox):
    script = r"seq 100; printf '\033[1m10%%\r99%%\377\nlast words'; exit 3"
    id = gpud.start(2).submit("--gpu-ids", 1, "--notify", "start,end,fail", "--name", "träin", "sh", "-c", script)
    (to, start), (_, end) = inbox.next(), inbox.next()
    assert to == [f"{gpud.job(id)['user']}@lab.example"]
    assert [start["Subject"], end["Subject"]] == [f"{HOST}: job 1 has started: träin", f"{HOST}: job 1 failed: träin"]
    text = end.get_content().replace("\r\n", "\n")
    assert all(fact in " ".join(text.split()) for fact in ("GPUs 1", "exit status 3"))
    assert text.endswith("\n\n" + "".join(f"{n}\n" for n in range(83, 101)) + "99%\ufffd\nlast words\n")


@pytest.mark.parametrize(
    "name", ["x\nBcc: eve@example.org\r\n\r\nbody", "=?utf-8?q?x=0ABcc:_eve@example.org?=", "x\u2028Bcc: e"]
)
def test_a_name_adds_no_header(gpud, inbox, name):
    gpud.start(1).submit("--mail", "a@example.org,b@example.org", "--name", name, "true")
    to, mail = inbox.next()
    assert to == ["a@example.org", "b@example.org"]
    assert [key for key in mail if not key.startswith(("Content-", "MIME-"))] == [
        "From",
        "To",
        "Subject",
        "Date",
        "Message-ID",
        "Auto-Submitted",
    ]
    assert "Bcc" in mail["Subject"]


def test_fail_is_silent_on_success_and_a_sweep_sends_one(gpud, inbox):
    gpud.start(2).ok("run", "--notify", "fail", "true")
    gpud.submit("--notify", "fail", "--array", "0-5", "sh", "-c", "echo task {task}; test {task} != 4")
    _, mail = inbox.next()
    assert all(words in mail.get_content() for words in ("job 2 failed", "5 done, 1 failed", "task 4"))
    gpud.ctl("run", "--notify", "fail", "false")
    assert "false" in inbox.next()[1]["Subject"]


@pytest.mark.parametrize(("uid", "sender"), [(0, "65534"), (64001, "64001")])
def test_sendmail_never_runs_as_root(gpud, uid, sender):
    need_root()
    gpud.folder.chmod(0o777)
    (sendmail := gpud.folder / "sendmail").write_text(f'#!/bin/sh\n(id -u; echo "$@"; cat) > {gpud.folder}/mail\n')
    sendmail.chmod(0o755)
    gpud.start(1, sendmail=str(sendmail), socket_mode="0666")
    id = gpud.submit("--notify", "end", "echo", "result", user=as_user(uid))
    await_event(gpud, id, "notified")
    lines = (gpud.folder / "mail").read_text().splitlines()
    assert (lines[0], lines[1], lines[-1]) == (sender, f"-i -- {gpud.job(id)['user']}", "result")


def test_a_machine_that_cannot_send_mail_says_so_at_once(gpud):
    result = gpud.start(1, sendmail="/no/sendmail").ctl("submit", "--notify", "end", "true")
    assert result.returncode == 0
    assert "no mail can be sent: this machine has no /no/sendmail" in " ".join(result.stderr.split())


def test_a_slow_webhook_blocks_no_job_and_outlives_a_crash(gpud, hook):
    id = gpud.start(1).submit("--notify", "start,end", "echo", "result", env=gpud.env | {"GPUD_WEBHOOK": hook.url})
    assert hook.next()["event"] == "start"
    gpud.ok("wait", id)
    finish(gpud.hold())
    gpud.kill()
    hook.go.set()
    gpud.start()
    again, end = hook.next(), hook.next()
    assert (again["event"], end["event"], end["log_tail"]) == ("start", "end", "result")
    assert (end["job"]["host"], end["job"]["id"], end["job"]["gpus"], end["job"]["state"]) == (HOST, id, [0], "done")


def test_a_failure_shows_in_the_jobs_events_without_the_address(gpud, hook, closed_port):
    hook.status = 503
    hook.go.set()
    gpud.start(1, sendmail=str(gpud.folder / "none"))
    cases = {"503": ["--webhook", hook.url], "refused": ["--webhook", f"http://127.0.0.1:{closed_port}/secret"]}
    for words, options in {**cases, "install a mail program": ["--notify", "end"]}.items():
        id = gpud.submit(*options, "true")
        assert words in await_event(gpud, id, "notify-failed")
        assert gpud.job(id)["state"] == "done"
    assert "secret" not in gpud.ok("events")


def test_the_mail_for_a_job_that_never_started_has_no_log(gpud, inbox):
    gpud.start(1).hold()
    gpud.ok("cancel", gpud.submit("--notify", "end", "--mail", "me@lab.example", "true"))
    _, mail = inbox.next()
    assert "cancelled" in mail["Subject"]
    assert "The end of the log" not in mail.get_content()


def test_a_booking_is_mailed_to_its_owner_who_has_no_job(gpud, inbox):
    gpud.start(1).ok("reserve", "--from", "+30m", "--time", "1h", "--user", "64001", "--reason", "a paper")
    (to, made), (_, reminder) = inbox.next(), inbox.next()
    assert to == ["64001@lab.example"]
    assert "(a paper)" in made.get_content()
    assert reminder["Subject"].startswith(f"{HOST}: 64001's booking R1 begins at ")
