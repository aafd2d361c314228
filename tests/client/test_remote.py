"""What --on decides before it connects."""

import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuctl.cli.remote import agent
from gpuctl.client import labels, options
from gpuctl.client.job_request import JobRequest
from gpuctl.protocol import mentions, units
from gpuctl.remote import arrays
from gpuctl.remote.slurm import records, shell
from gpuctl.remote.ssh import orders, placement
from tests.support.harness import assert_refused


@pytest.fixture
def targets(gpud):
    """Writes the user's file. No ssh can be found, so nothing is reached."""
    gpud.env |= {"XDG_CONFIG_HOME": str(gpud.folder), "PATH": str(gpud.folder)}
    (gpud.folder / "gpud").mkdir()
    return (gpud.folder / "gpud/targets.toml").write_bytes


@pytest.mark.parametrize("name", ["-oProxyCommand=id", "me@-x", "a b", "a;id", "$(id)", "", "a,,b", "a\nb"])
def test_a_name_that_ssh_could_misread_is_refused(gpud, targets, name):
    assert_refused(gpud.ctl("run", f"--on={name}", "true"), 2, "as a target")
    assert_refused(gpud.ctl("show", f"--on={name}", "1"), 2, "as a target")
    assert_refused(gpud.ctl("show", "--", "-oProxyCommand=id:1"), 2, "as a target")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[x]\nhost = "-oProxyCommand=id"', "line 2: host"),
        ('["-x"]', "begin with a dash"),
        ('[x]\nhots = ["a"]', "did you mean 'hosts'"),
        ('[x]\nhosts = "a"', "must be a list"),
        ("[x]\nhosts = []", "it is empty"),
        ('[x]\nhosts = ["a"]\nhost = "b"', "both host and hosts"),
        ('[x]\npartition = "gpu"', "slurm = true"),
        ('[x]\nslurm = true\nhosts = ["a"]', "not for Slurm"),
        ('[x]\nfolder = "work"', "whole path"),
        ("[x]\ntimeout = 5", "no unit"),
        ('hosts = ["a"]', "outside any target"),
        ('[x.lab]\nhost = "a"', "in quotes"),
        ('[x]\nhosts = ["y"]\n[y]\nslurm = true', "a Slurm cluster"),
        ('[x]\nhosts = ["x"]', "a pool itself"),
        ("[x", "not valid TOML"),
    ],
)
def test_a_mistake_in_the_file(gpud, targets, text, words):
    targets(text.encode())
    result = gpud.ctl("ls", "--on", "x")
    assert_refused(result, result.returncode or 1, words)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_file_as_windows_saves_it(gpud, targets, encoding):
    targets('# café\r\n[x]\r\nhosts = [" a", "b", "a"]'.encode(encoding))
    assert_refused(gpud.ctl("show", "x:1"), 2, "its hosts: a, b\n")


@pytest.mark.parametrize(
    "option",
    [
        *("--gpu-ids=0", "--gpu-mem=1G", "--share", "--max-util=0", "--window=1m", "--res=x", "--priority=1"),
        *("--preemptible", "--grace=0", "--webhook=http://127.0.0.1/", "--tty", "--retries=1", "--all-or-nothing"),
        *("--max-wait=1m", "--type=a,b", "--time=0", "--ram=0", "--nodes=0", "--slurm-arg=--out=x"),
        "--env=RANDOM=1",
    ],
)
def test_what_slurm_cannot_honour_is_refused_by_name(gpud, targets, option):
    targets(b"[x]\nslurm = true")
    assert_refused(gpud.ctl("submit", "--on", "x", option, "true"), 2, option.partition("=")[0], "on Slurm")


@pytest.mark.parametrize(
    "arguments",
    ["request", "release", "adopt 1", "metrics", "run --nodes 2 true", "run --slurm-arg=-v true"],
)
def test_what_makes_no_sense_on_a_host_says_so(gpud, targets, arguments):
    verb, *rest = arguments.split()
    assert_refused(gpud.ctl(verb, "--on", "x", *rest), 2, "cannot use --")


candidates = st.lists(
    st.builds(placement.Candidate, st.uuids(), st.integers(0, 8), st.integers(0, 8), st.integers(0, 50)),
    min_size=1,
    max_size=5,
    unique_by=lambda candidate: candidate.host,
)


@given(candidates, st.integers(1, 60), st.integers(1, 3), st.none() | st.integers(1, 70))
def test_a_spread_sweep_has_each_task_once_and_keeps_its_limit(hosts, size, step, limit):
    tasks = [range(0, size, step), range(100, 103)]
    texts = [arrays.as_text(part.tasks, part.limit) for part in placement.spread(hosts, tasks, limit).values()]
    parts = [[task for span in records.numbers(array) for task in span] for array in texts]
    assert [task for part in parts for task in part] == [task for span in tasks for task in span]
    if limit:
        assert sum(min(len(part), int(a.partition("%")[2])) for part, a in zip(parts, texts, strict=True)) <= limit


@given(candidates, st.integers(1, 60))
def test_no_task_waits_while_a_host_has_room(hosts, size):
    shares = placement.shares(hosts, size)
    started = sum(min(share, host.now) for share, host in zip(shares, hosts, strict=True))
    assert started == min(size, sum(host.now for host in hosts))


def test_a_job_that_must_wait_gets_the_shortest_queue():
    hosts = [
        placement.Candidate(name, 0, slots, waiting) for name, slots, waiting in (("a", 2, 3), ("b", 2, 1), ("c", 0, 0))
    ]
    assert placement.choose(hosts).host == "b"


@given(st.lists(st.binary().filter(lambda word: b"\0" not in word), min_size=1))
def test_bash_reads_back_any_word(words):
    script = "printf '%s\\0' " + shell.join(list(map(os.fsdecode, words)))
    assert "\n" not in script
    assert subprocess.check_output(["bash"], input=os.fsencode(script)).split(b"\0")[:-1] == words


def reply_that_mentions():
    reason = f"drained for ticket #4521 and job 7; held by al #{mentions.job('41.3')}; see `{mentions.LS}`"
    return {"gpus": [mentions.to_wire({"reason": reason}, "reason")], "jobs": [{"reason": "it waits for job 1"}]}


def test_only_the_ids_that_a_daemon_marked_get_its_name():
    reason = "drained for ticket #4521 and job 7; held by al #a:41.3; see `gpuctl ls --on a`"
    assert labels.label(reply_that_mentions(), "a") == {
        "gpus": [{"reason": reason, "target": "a"}],
        "jobs": [{"reason": "it waits for job 1", "target": "a"}],
    }


def test_a_local_reply_keeps_its_words_and_loses_its_mentions():
    (gpu,) = labels.label(reply_that_mentions(), None)["gpus"]
    assert gpu == {"reason": "drained for ticket #4521 and job 7; held by al #41.3; see `gpuctl ls`"}


# A value for every option of `submit` that an agent is sent.
EVERY_OPTION = """-n 2-8 --gpu-ids 0,GPU-ab --type a100,h100 --gpu-mem 0.3G --share --max-util 0 --window 90s --cpus 3
    --ram 999.7T --res a --res b=2 --priority -4 --preemptible --time 0 --signal USR1@1.5m --grace 250ms --max-wait 2d
    --name= --notify start,fail --mail a@b,c --webhook http://h/x --chdir \udcff --env A=b=c --env D= --nodes 2
    --slurm-arg=-v -o x --after 1,2.3 --after-any 4 --array 9,0-7:2%3 --file - --retries 1 --no-restart --tty
    --all-or-nothing --begin +2h --suspendable --idle 0 -e y --overwrite --max-failures 3 --snapshot --hold
    --script"""


def test_an_agent_reads_every_option_as_it_was_meant():
    def comparable(values):
        return values | {name: list(map(str, values[name])) for name in ("after", "after_any")}

    _, typed, _ = options.parse(["submit", *EVERY_OPTION.split()])
    assert typed.keys() == {option.name for option in options.OPTIONS["submit"]} - {
        "on",
        "dry_run",
        "wait",
        "json",
        "param",
        "params",
    }
    meant = options.read_values("submit", typed)
    sent = orders.given("submit", JobRequest([], {}, meant))
    read = options.read_values("submit", {name: agent.decoded(text) for name, text in sent.items()})
    assert abs(read.pop("begin") - meant.pop("begin")) < 1e-5
    assert comparable(read) == comparable(meant)
    assert orders.given("submit", JobRequest([], {}, {})) == {}


@given(st.integers(0, units.MAX_SIZE))
def test_a_size_reaches_an_agent_to_the_byte(size):
    assert units.parse_size(orders.given("run", JobRequest([], {}, {"ram": size}))["ram"].decode()) == size
