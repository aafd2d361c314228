"""Past each limit comes a clear refusal, and one user at all of them stops nobody else."""

import sys
from contextlib import ExitStack, suppress

from gpud.core.state.model import Demand, Spec
from tests.support.harness import GPUCTL, Wire, as_user, assert_refused, line_from, need_root, until

GREEDY = as_user(64001, 64100)
# The real caps on jobs and bytes take minutes to reach; `make bench` goes most of the way.
LOWERED = """
import resource, sys
from gpud import cli
from gpud.core.jobs import admission
from gpud.server.transport import quota
admission.MAX_JOBS, quota.MAX_BUFFERED = 600, 16 << 20
resource.setrlimit(resource.RLIMIT_NOFILE, (3600, 3600))
del sys.argv[1]
cli.main()
"""
# Each job has a lane of its own, and each connection asks for the dearest answer there is, again and again.
HOG = """
import selectors, socket, sys, msgpack
from tests.support.harness import Wire
wire, path = Wire(sys.argv[1]), sys.argv[1]
job = dict(command=[b"true"], cwd=b"/", payload=b"")
sweep = {"log": b"/dev/null", "sweep": {"spans": [{"first": 1, "last": 1_000_000}]}}
assert "ok" in wire.call("submit", key="sweep", batch=sweep, demand={"gpu_ids": ["0"]}, **job)
for number in range(1, 10_000):
    demand = {"gpu_ids": ["0"], "time": number}
    reply = wire.call("submit", key=str(number), batch={"log": b"/dev/null"}, demand=demand, **job)
    if "error" in reply:
        print(reply["error"]["message"], flush=True)
        break
body = msgpack.packb({"v": 1, "verb": "ls"})
ready = selectors.DefaultSelector()
for _ in range(299):
    (each := socket.socket(socket.AF_UNIX)).connect(path)
    each.sendall((len(body).to_bytes(4, "big") + body) * 500)
    ready.register(each, selectors.EVENT_READ)
print(Wire(path).receive()["error"]["message"], flush=True)
while True:
    for key, _ in ready.select():
        key.fileobj.recv(1 << 20)
"""


def test_one_user_at_every_limit_does_not_stop_anothers_run(gpud, request):
    need_root()
    gpud.prefix = [sys.executable, "-c", LOWERED]
    gpud.start(2, socket_group=64100).hold("--gpu-ids", "0")
    hog = gpud.popen([*GREEDY, sys.executable, "-c", HOG, gpud.socket], cwd=request.config.rootpath)
    assert "over 600 jobs" in line_from(hog.stdout)
    assert "300 open already" in line_from(hog.stdout)
    assert gpud.ok("run", "printenv", "GPUD_GPUS", user=as_user(64002, 64100)) == "1\n"
    assert hog.poll() is None


def test_requests_that_are_never_finished_are_capped_in_bytes(gpud):
    gpud.prefix = [sys.executable, "-c", LOWERED]
    wires = [Wire(gpud.start(1).socket)] + [Wire(gpud.socket) for _ in range(5)]
    for wire in wires:
        with suppress(ConnectionError):
            wire.socket.sendall((4_000_000).to_bytes(4, "big") + bytes(3_900_000))
    assert "over 16M of yours" in wires[4].receive()["error"]["message"]
    for wire in wires:
        wire.__exit__()
    until(lambda: gpud.ctl("run", "true").returncode == 0, "the bytes to be given back")


def test_as_much_as_linux_lets_a_command_have_gets_through(gpud):
    big = {f"BIG{n}": "x" * 100_000 for n in range(8)}
    words = ["sh", "-c", "echo $# ${#BIG7}", "sh", *["y" * 99] * 8000]
    gpud.start(1)
    assert gpud.ok("run", *words, env=gpud.env | big) == "8000 100000\n"
    gpud.ok("wait", id := gpud.submit(*words, env=gpud.env | big))
    assert gpud.ok("logs", id) == "8000 100000\n"


def test_past_a_limit_is_a_refusal_that_names_it(gpud):
    gpud.start(1)
    assert_refused(gpud.ctl("submit", "--array", "0-1000000", "true"), 2, "sweeps of 1000000")
    assert_refused(gpud.ctl("submit", "--name", "x" * 257, "true"), 2, "256")
    roomy = ["prlimit", "--stack=unlimited", "sh", "-c", 'for n in $(seq 40); do export B$n=$X; done; exec "$@"', "sh"]
    huge = gpud.run([*roomy, GPUCTL, "submit", "true"], env=gpud.env | {"X": "x" * 100_000})
    assert_refused(huge, 2, "commands and environment come to 4M")
    assert gpud.job(1) is None


def test_jobs_start_and_end_while_their_owner_is_over_the_allowance(gpud):
    gpud.prefix = [sys.executable, "-c", LOWERED]
    first = gpud.start(1).gated()
    for _ in range(10):
        gpud.submit("sh", "-c", "echo >>ran", "x" * 60_000)
    with ExitStack() as stack:
        while "ok" in gpud.call("stats"):
            stack.enter_context(Wire(gpud.socket)).send({"v": 1, "verb": "ls", "fresh": False})
        gpud.open_gate(first)
        until(lambda: (ran := gpud.folder / "ran").exists() and len(ran.read_text()) == 10, "all to run")


def test_a_refused_request_leaves_nothing_in_memory():
    demand = Demand(types=("x" * 2000,))
    before = sys.getrefcount(demand)
    Spec("key", "run", 0, "root", demand, None)
    assert sys.getrefcount(demand) == before


def test_a_look_up_of_the_callers_groups_that_hangs_is_refused_in_plain_words(gpud, directory):
    gpud.tables = "[limits.group.no-such-group]\ngpus_per_user = 1\n"
    gpud.start(1)
    (directory / "hang-getgrgid_r").touch()
    assert_refused(gpud.ctl("submit", "true"), 1, "the look-up of accounts does not answer")
    (directory / "hang-getgrgid_r").unlink()
    gpud.ok("submit", "--wait", "true")
