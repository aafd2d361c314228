"""`gpuctl web` without a browser: who gets in, bad requests, and great sizes."""

import os
import random
import socket
import time
from contextlib import suppress
from pathlib import Path

import pytest

from gpuctl.client.notes import warning
from gpuctl.web.acting import checking
from gpuctl.web.reading.bars import Bar, Sliver, sort_out
from tests.releases import source
from tests.releases.source import use_code
from tests.support.harness import PATIENCE, as_user, assert_refused, finish, line_from, need_root, until
from tests.web.past import DAY, give_past
from tests.web.support import Web

READS = [
    "/",
    "/static/main.js",
    "/api/overview",
    "/api/jobs/1",
    "/api/jobs/1/log",
    "/api/places",
    "/api/report",
    "/api/timeline",
]
WRITES = [
    "/api/jobs",
    "/api/jobs/1/download",
    "/api/jobs/1/cancel",
    "/api/jobs/1/retry",
    "/api/preview",
    "/api/bookings",
    "/api/bookings/1",
]
SOON = time.strftime("%Y-%m-%dT%H:%M", time.localtime(time.time() + DAY))


def status(web, path, body=None, **headers):
    with web.open(path, body, **headers) as response:
        return response.status


def test_only_the_token_at_this_address_gets_in(gpud, web):
    gpud.await_log(gpud.gated(), "attempt")
    with web.open(f"/?token={web.token}", Authorization=None) as entry:
        cookie = entry.getheader("Set-Cookie").partition(";")[0]
    assert web.token not in cookie
    for path in READS + WRITES:
        body = {"commands": "true"} if path in WRITES else None
        for wrong in (None, "Bearer ", "Bearer é", f"Bearer {web.token[:-1]}"):
            assert status(web, path, body, Authorization=wrong) == 401, path
        for host in ("example.org", f"localhost.example.org:{web.port}", f"example.org:{web.port}@localhost"):
            assert status(web, path, body, Host=host) == 403, path
        for origin in ("http://example.org", "null", f"http://127.0.0.1:{web.port + 1}"):
            assert status(web, path, body, Origin=origin) == 403, path
        assert status(web, path, body, Authorization=None, Cookie=cookie) == (401 if "api" in path else 200)
    assert status(web, "/api/jobs/1/download", "token=wrong", Authorization=None) == 401
    assert [job["state"] for job in gpud.listing()["jobs"]] == ["running"]
    tunnelled = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert [status(web, path, **tunnelled) for path in READS] == [200] * len(READS)


def test_the_token_is_in_no_process_and_no_job(gpud, web):
    job = web.job_of("env; sleep 600")
    gpud.await_log(job, "GPUD_JOB_ID")
    seen = gpud.ok("logs", job).encode()
    for pid in gpud.processes():
        with suppress(OSError):
            seen += Path(f"/proc/{pid}/cmdline").read_bytes() + Path(f"/proc/{pid}/environ").read_bytes()
    assert b"\0web\0" in seen
    assert web.token.encode() not in seen


def test_it_listens_on_loopback_and_says_how_to_tunnel(web):
    assert f"ssh -N -L {web.port}:127.0.0.1:{web.port} " in line_from(web.process.stderr)
    listening = [line.split()[1] for line in Path("/proc/net/tcp").read_text().splitlines() if line.split()[3] == "0A"]
    assert [address for address in listening if address.endswith(f":{web.port:04X}")] == [f"0100007F:{web.port:04X}"]


def test_a_socket_is_private_and_is_replaced_only_when_dead(gpud):
    gpud.start(1)
    path = gpud.folder / "a b:c.sock"
    first = Web(gpud, "--socket", path)
    assert f"-L '{first.port}:{gpud.folder}/a b\\:c.sock' " in line_from(first.process.stderr)
    assert path.stat().st_mode & 0o777 == 0o600
    assert_refused(gpud.ctl("web", "--socket", path), 1, "in use")
    assert_refused(gpud.ctl("web", "--socket", gpud.config), 1, "is not a socket")
    assert_refused(gpud.ctl("web", "--socket", ""), 2, "as a path")
    first.process.kill()
    first.process.wait()
    second = Web(gpud, "--socket", path)
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(path))
        client.sendall(f"GET /?token={second.token} HTTP/1.1\r\nHost: localhost:1\r\n\r\n".encode())
        assert client.recv(99).startswith(b"HTTP/1.1 200")
    second.process.terminate()
    second.process.wait(PATIENCE)
    assert not path.exists()


def test_bad_input_is_explained(gpud, web):
    assert_refused(gpud.ctl("web", "--port", web.port), 1, "in use")
    assert_refused(gpud.ctl("web", "--port", "65536"), 2, "as a port")
    for reply, words in (
        (web.submit(" \n# nothing"), "cannot submit nothing"),
        (web.submit("pyhton train.py"), "command not found"),
        (web.submit("true\necho 'open"), "line 2"),
        (web.submit('# one line\necho "unclosed'), "cannot submit line 2: it is not a whole shell command"),
        (web.submit("for a in 1 2; do\necho $a\ndone"), "cannot submit line 1: it is not a whole shell command"),
        (web.submit("sleep 9 &"), "line 1: it ends in &"),
        (web.submit("true\ntrue", array="0-3", as_sweep=True), "cannot run task 3: you gave only 2 commands"),
        (web.submit("true", python="/bin/sh"), "cannot use /bin/sh: it is not the `python` of"),
        (web.submit("true", python="/no/such"), "no such folder"),
        (web.submit("true", folder="/no/such"), "cannot enter the folder"),
        (web.submit("true", python="/etc"), "no bin/python"),
        (web.submit("true", gpus="3"), "this machine has 2"),
        (web.submit("true", name="a\0b"), "cannot read the request's name"),
        (web.submit("true", file="/etc/passwd"), "cannot use the option"),
        (web.submit("true \ud800"), "cannot read the request"),
        (web.api("jobs", b"[1"), "not a JSON object"),
        (web.api("overview?skip=-1"), "whole number"),
        (web.api("jobs/x/log"), "as a job id"),
        (web.api("jobs/1,2"), "as a job id"),
        (web.api("jobs/elsewhere:1"), "this page is for this machine"),
        (web.api("report?since=never"), "never"),
        (web.api("report?since=500d"), "cannot show the time since"),
        (web.api("timeline?before=x"), "whole number"),
        (web.api("bookings", {"fields": {}}), "when the booking ends"),
        (web.api("bookings", {"fields": {"from": "2001-01-01T09:00", "until": SOON}}), "--from is in the past"),
        (web.api("bookings", {"fields": {"until": "2001-01-01T09:00"}}), "--until is in the past"),
        (web.api("bookings", {"fields": {"until": "9000-01-01T09:00"}}), "over ten years away"),
        (web.api("bookings", {"fields": {"until": SOON, "gpus": "2", "gpu_ids": "0"}}), "cannot use both"),
        (web.api("bookings", {"fields": {"until": SOON, "maintenance": True}}), "cannot plan"),
        (web.api("bookings/7/cancel", {}), "R7"),
        (web.api("bookings/7", {"fields": {"until": SOON}}), "R7"),
        (web.api("bookings/7", {"fields": {"user": "root"}}), "cannot use the option"),
        (web.submit("true\n\npyhton train.py"), "line 3: cannot run 'pyhton'"),
        (web.submit("true\npyhton train.py", as_sweep=True), "line 2: cannot run 'pyhton'"),
        (web.submit("true\n" * 101), "over 100 jobs"),
        (web.submit("true", param="lr"), "lr"),
        (web.submit("true", params="-"), "cannot use the option"),
    ):
        assert words in reply["error"]["message"]
    assert web.submit("true\npyhton x")["error"]["hint"].endswith("; nothing was submitted")
    assert web.submit("true\ntrue", folder="/no/such")["error"]["message"].startswith("cannot enter")
    assert not gpud.listing()["jobs"]
    with socket.create_connection(("127.0.0.1", web.port)) as client:
        client.sendall(b"\x16\x03\x01 not HTTP\r\n\r\n")
        assert b"400" in client.recv(99)


@pytest.mark.parametrize(
    ("line", "shown", "output"),
    [
        ("echo 'a  b' --c=d", ["echo", "a  b", "--c=d"], "a  b --c=d\n"),
        ("A=1 printenv A", ["-c", "A=1 printenv A"], "1\n"),
        ('echo "$GPUD_GPUS" | cat', ["-c", 'echo "$GPUD_GPUS" | cat'], "0\n"),
        ("command -v cd", ["-c", "command -v cd"], "cd\n"),
        ("export A=1", ["-c", "export A=1"], ""),
        ("umask 077", ["-c", "umask 077"], ""),
        ("echo a \\\n b", ["echo", "a", "b"], "a b\n"),
    ],
)
def test_a_line_means_what_it_would_in_a_shell(gpud, web, line, shown, output):
    job = int(web.job_of(line))
    assert gpud.ok("logs", "-f", job) == output
    assert gpud.job(job)["command"][-len(shown) :] == shown


def test_doubts_come_before_anything_is_queued(gpud, web):
    for commands, fields, words in (
        ("echo {lr}", {}, "{lr} is not replaced"),
        ("true\necho {lr} > out", {"as_sweep": True}, "line 2: {lr} is not replaced"),
        ("echo {lr}", {"param": "lr=1,2 seed=0-4"}, "the text '2 seed=0-4' as one value"),
        ("echo {lr}", {"param": "lr=[1e-3, 3e-4]"}, "the text '[1e-3, 3e-4]' as one value"),
        ("echo {lr}", {"param": "lr=1e-3 3e-4"}, "the text '1e-3 3e-4' as one value"),
        ("echo {opt}", {"param": "opt='adam','sgd'"}, "the text \"'adam'\" as one value"),
        ("echo {lr}\ntrue", {"param": "lr=1,2"}, "line 2: the command has no {lr}"),
        ("cd /tmp\nexport A=1\ntrue", {}, "line 1 is a task of its own"),
        ("cd /tmp\ntrue", {"as_sweep": True}, "line 1 is a task of its own"),
        ("A=1\ntrue", {}, "line 1: it runs by itself"),
    ):
        assert words in web.submit(commands, **fields)["doubts"][0]["message"]
    assert web.submit("cd /tmp\ntrue", is_sure=True) == {"jobs": ["1", "2"], "said": []}
    assert "jobs" in web.submit("echo {size} ${HOME} {}", param="size=[64, 64],[128, 128]")


def test_variables_mean_what_they_do_in_a_shell_or_are_refused(gpud, web):
    gpud.ok("wait", job := gpud.submit("sh", "-c", "env | grep ^ZZ | sort"))
    for line, words in (
        ("ZZC = 3", "'ZZC' is not NAME=value"),
        ("ZZC=a b", "'b' is not NAME=value"),
        ("ZZC='a", "a quote is not closed"),
        ('PATH="$PATH:/x"', "its $ needs a shell"),
        ("ZZC=~/x", "its ~ needs a shell"),
        ("ZZC=1; ZZD=2", "its ; needs a shell"),
        ("ZZC=\u201ca\u201d", "it has U+201C"),
    ):
        reply = web.api(f"jobs/{job}/retry", {"again": True, "env": f"\nZZA=1\r\n{line}"})
        assert f"line 3: {words}" in reply["error"]["message"]
    lines = "export ZZA=1\nZZB=\"a b;~\"\n# it's\nZZC=1 ZZD=a#b  # costs $5\nZZE='$HOME' ZZF="
    (retry,) = web.api(f"jobs/{job}/retry", {"again": True, "env": lines})["jobs"]
    assert gpud.ok("logs", "-f", retry) == "ZZA=1\nZZB=a b;~\nZZC=1\nZZD=a#b\nZZE=$HOME\nZZF=\n"


def test_a_tilde_in_the_log_file_is_the_home_folder(gpud):
    gpud.start(1)
    gpud.env["HOME"] = str(gpud.folder / "me")
    gpud.ok("wait", Web(gpud).job_of("echo hello", output="~/my.log"))
    assert (gpud.folder / "me/my.log").read_text() == "hello\n"


def test_an_admin_who_reorders_does_not_pass_others(gpud):
    need_root()
    gpud.start(1, socket_mode="0666")
    held = gpud.hold()
    other = gpud.queue("true", user=as_user(61234))
    own = gpud.submit("sleep", "600")
    Web(gpud).api(f"jobs/{own}/first", {})
    assert (gpud.job(own)["demand"]["priority"], gpud.job(own)["place"]) == (1, 2)
    finish(held)
    assert other.wait(PATIENCE) == 0


def test_a_gigabyte_and_stalled_readers_cost_no_memory(gpud, web):
    job = gpud.gated("-o", "out")
    gpud.await_log(job, "attempt")
    os.truncate(gpud.folder / "out", 1 << 30)
    with (gpud.folder / "out").open("a") as out:
        out.write("\nthe end\n")
    web.api("overview")
    before = web.peak_memory()
    stalled = [web.open(f"/api/jobs/{job}/download", b"") for _ in range(10)]
    with web.open(f"/api/jobs/{job}/log") as window:
        assert window.read().endswith(b"the end\n")
    assert gpud.ctl("run", "true").returncode == 0
    assert sum(map(len, iter(lambda: stalled[0].read(1 << 20), b""))) == (1 << 30) + 9
    assert web.peak_memory() - before < 64 << 20
    for response in stalled:
        response.close()


def test_a_window_on_endless_progress_bars_is_bounded(gpud, web):
    gpud.ok("wait", job := gpud.submit("-o", "out", "true"))
    (gpud.folder / "out").write_bytes((b"\r" + b"#" * 999) * 100_000)
    web.api("overview")
    before = web.peak_memory()
    for query in ("", "after=0"):
        with web.open(f"/api/jobs/{job}/log?{query}") as window:
            assert 1 << 19 < int(window.getheader("Log-End")) - int(window.getheader("Log-Begin")) <= 64 << 20
            assert len(window.read()) < 1 << 19
    assert web.peak_memory() - before < 32 << 20


def test_a_long_queue_is_listed_by_pages_in_its_order(gpud, web):
    gpud.hold("-n", "2")
    batch = {"log": b"/dev/null"}
    for number in range(120):
        demand = {"priority": int(number == 100)}
        gpud.call("submit", key=str(number), command=[b"true"], cwd=b"/", batch=batch, payload=b"", demand=demand)
    pages = [web.api(f"overview?skip={skip}") for skip in (0, 50, 100)]
    assert [(page["more"], page["waiting"]) for page in pages] == [(70, 120), (20, 120), (0, 120)]
    assert [job["id"] for page in pages for job in page["jobs"][1:]] == [102, *range(2, 102), *range(103, 122)]
    assert "\n102 " in gpud.ok("ls")


def test_short_jobs_keep_their_length_and_never_cover_a_long_one():
    def bar(begun, ended, user="alice"):
        return Bar(begun, ended, 0, user, "1", "")

    bars = [bar(0, 1), bar(1, 2, "bob"), bar(3, 4), bar(4, 50), bar(50, 52), bar(50, 52, "bob"), bar(90, 91)]
    wide, clusters = sort_out(bars, column=5)
    assert wide == [bar(4, 50)]
    assert [cluster.slivers(5) for cluster in clusters] == [
        [Sliver(0, 2, "alice"), Sliver(2, 3, "bob")],
        [Sliver(50, 51, "alice"), Sliver(51, 52, "bob")],  # they shared the GPU
        [Sliver(90, 91, "alice")],
    ]


def test_ended_jobs_are_listed_by_their_ends_whatever_their_ids(gpud):
    ends = random.Random(0).sample(range(60, DAY), 130)
    give_past(gpud, [("alice", 0, DAY, ago) for ago in ends])
    gpud.start(1)
    web, latest_first = Web(gpud), [ends.index(ago) + 1 for ago in sorted(ends)]
    pages = [web.api(f"recent?skip={skip}") for skip in range(0, 140, 20)]
    assert [job["id"] for page in pages for job in page["jobs"]] == latest_first
    assert [page["more"] for page in pages] == [True] * 6 + [False]

    long = gpud.gated()
    for _ in range(21):
        gpud.call(
            "cancel",
            job=gpud.call(
                "submit", key=os.urandom(8).hex(), command=[b"true"], cwd=b"/", batch={"log": b"/dev/null"}, payload=b""
            )["ok"]["job"],
        )
    until(lambda: web.api("recent?skip=0")["jobs"][0]["id"] == long + 21)
    gpud.open_gate(long, 2)
    until(lambda: web.api("recent?skip=0")["jobs"][0]["id"] == long)


def test_the_retry_of_a_moved_job_goes_last(gpud, web):
    gpud.hold("-n", "2")
    jobs = [gpud.submit("true") for _ in range(3)]
    web.api(f"jobs/{jobs[2]}/first", {})
    web.api(f"jobs/{jobs[0]}/last", {})
    gpud.ok("cancel", jobs[2])
    (retry,) = web.api(f"jobs/{jobs[2]}/retry", {})["jobs"]
    assert [gpud.job(int(job))["place"] for job in (jobs[1], jobs[0], retry)] == [1, 2, 3]


def test_a_batch_that_is_refused_midway_says_what_was_queued(gpud, web):
    reply = web.submit("sleep 601\nsleep 602\nsleep 603", all_or_nothing=True)
    assert reply["jobs"] == ["1", "2"]
    assert "only the first 2 of 3 commands are queued" in reply["said"][0]


def test_a_member_is_told_why_they_cannot_book_and_is_offered_no_cancel(gpud):
    need_root()
    gpud.start(1, socket_mode="0666")
    gpud.ok("reserve", "--from", "+5h", "--time", "1h")
    web = Web(gpud, user=as_user(61234))
    assert "admin" in str(web.api("bookings", {"fields": {"until": SOON}})["error"])
    (host,) = web.api("timeline")["hosts"]
    assert (host["is_admin"], host["bookings"][0]["may_change"]) == (False, False)


def test_the_page_refuses_and_warns_as_the_command_does(gpud, web):
    for line, words in (
        ("bash", "from stdin"),
        ("echo\u00a0a", "no-break space"),
        ("true\necho \u201ca\u201d", "line 2"),
    ):
        assert words in web.submit(line)["error"]["message"]
    assert "%a in --output is not replaced" in web.submit("true", array="0-1", output="out-%a")["doubts"][0]["message"]
    gpud.await_state(job := int(web.job_of("true")), "done")
    assert web.api(f"jobs/{job}/retry", {"again": True})["said"] == []


def test_the_first_releases_daemon_is_shown_and_retries(gpud):
    use_code(gpud, client=source.ROOT, daemon=source.get())
    gpud.start(1)
    web = Web(gpud)
    gpud.await_state(int(sweep := web.job_of("test {task} = 0", array="0-1")), "failed")
    for path in ("overview", "recent", "trends", "timeline", "report", f"jobs/{sweep}.1"):
        assert "error" not in web.api(path), path
    assert [task["state"] for task in web.api(f"jobs/{sweep}")["listed"]["rows"]] == ["done", "failed"]
    assert web.api(f"jobs/{sweep}/retry")["left"] == 1
    (retry,) = web.api(f"jobs/{sweep}/retry", {})["jobs"]
    assert gpud.job(int(retry))["tasks"]["total"] == 1
    assert "too old" in web.api("bookings", {"fields": {"until": SOON}})["error"]["message"]


def test_a_doubt_with_no_hint_hides_no_other_warning():
    doubt, of_daemon = warning("an odd command"), warning("no mail can be sent")
    assert checking.without_doubts([warning("an odd command"), of_daemon], [doubt]) == [of_daemon]
