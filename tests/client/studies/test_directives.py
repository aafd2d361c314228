"""From a script's directives to a request. tests/cluster/test_scripts.py holds the spellings to a real sbatch."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpuctl.client import options
from gpuctl.client.scripts.translation import translate
from gpuctl.protocol.units import GIB
from gpuctl.protocol.wire import Refusal

PLAIN = """#!/bin/bash
#SBATCH --gres=gpu:a100:2   # two of them
#SBATCH -c 4 --mem=8G
#GPUD --time 2h
python train.py
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Gives the request for a script's text or bytes, with what was said as its `notes`."""
    monkeypatch.chdir(tmp_path)

    def read(text, *typed, arguments=()):
        (tmp_path / "job.sh").write_bytes(text if isinstance(text, bytes) else text.encode())
        notes = []
        request = options.read_job(*options.parse(["submit", *typed, "--script", "job.sh", *arguments]))
        request.environment = {}
        request = translate(request, notes.append)
        request.notes = [note.text.removeprefix("job.sh, ") for note in notes]
        return request

    return read


def script(*lines, body="true"):
    """A line that begins with a dash is for sbatch. The first is line 2."""
    return "\n".join(["#!/bin/bash", *(f"#SBATCH {line}" if line[0] == "-" else line for line in lines), body, ""])


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.replace("\n", "\r").encode(),
    ],
)
def test_a_script_from_another_system_is_copied_as_a_clean_one(read, saved):
    request = read(saved)
    assert (request.gpus, request.type, request.cpus, request.ram) == ((2, None), ["a100"], 4, 8 * GIB)
    assert (request.time, request.script_content["text"], request.notes) == (7200, PLAIN.encode(), [])


def test_the_command_line_comes_first_then_gpud_lines_and_amounts_follow_them(read):
    text = script("-G1 --cpus-per-gpu=2 --mem-per-cpu=1G -t 10 --nice=5", "#GPUD --time 1h --env A=1 --env B=2")
    request = read(text, "-n", "3", "--priority", "0", "--env", "B=3")
    assert (request.gpus, request.cpus, request.ram) == ((3, None), 6, 6 * GIB)
    assert (request.time, request.priority, dict(request.env)) == (3600, 0, {b"A": b"1", b"B": b"3"})
    assert read(script("-G a100:4"), "--gpu-ids", "1").demand()["gpus"] == 1
    assert read(script("-d singleton"), "--after", "3").after[0].job == 3


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["-G rtx_3090:1"], {"type": ["rtx_3090", "rtx-3090", "rtx 3090"]}),
        (["--gres=gpu:rtx2080ti"], {"type": ["rtx2080ti", "rtx 2080 ti"]}),
        (["--tres-per-task=cpu=2,gres/gpu:a100=1 -n2"], {"gpus": (2, None), "cpus": 4, "type": ["a100"]}),
        (["--gres=shard:2"], {"gpus": (1, None), "share": True}),
        (["#GPUD --gpu-mem 20G"], {"gpus": (1, None), "output": None, "overwrite": False}),
        (["-c1"], {"gpus": (0, None), "name": "job.sh", "output": "slurm-{job}.out", "overwrite": True}),
        (["-a 1-3"], {"output": "slurm-{sweep}_{task}.out"}),
        (["-o %x.%4j.%a.%q -e none"], {"output": "{name}.{job:4}.4294967294.%q", "error": "/dev/null"}),
        (["-o same -e same --open-mode=append"], {"output": "same", "error": None, "overwrite": False}),
        (["-t 10 --signal=B:SIGUSR1"], {"signal": (10, 60)}),
        (
            ["--mail-type=BEGIN,fail --mail-user=a@example.org"],
            {"notify": ["start", "fail"], "mail": ["a@example.org"]},
        ),
        (["--mail-user=a@example.org"], {"notify": (), "mail": ()}),
        (["-H --no-requeue"], {"hold": True, "no_restart": True}),
        (["--no-requeue", "--requeue"], {"no_restart": False}),
        (["#GPUD --webhook https://example.org/a#ntfy # note"], {"webhook": "https://example.org/a#ntfy"}),
    ],
)
def test_what_directives_become(read, lines, expected):
    request = read(script(*lines))
    assert {name: getattr(request, name) for name in expected} == expected


def test_dependencies(read):
    request = read(script("-d afterok:12:13_4,afterany:15,16"))
    assert (list(map(str, request.after)), list(map(str, request.after_any))) == (["12", "13.4"], ["15", "16"])


def test_each_line_that_is_ignored_is_named(read):
    ignored = {
        "-p gpu": "--partition=gpu",
        "# SBATCH --mem=1G": "exactly #SBATCH",
        "  #SBATCH --mem=1G": "exactly #SBATCH",
        "#sbatch -c 2": "exactly #SBATCH",
        "#!SBATCH -c 2": "exactly #SBATCH",
        "#PBS -l walltime=1:00:00": "another scheduler",
        "--gres=gpu:1,lscratch:10": "lscratch in --gres",
        "-J first": "line 10 gives it again",
        "-J second --mem=0": "not limited",
        "--signal=USR1@60": "no time limit",
        "--mail-type=END,TIME_LIMIT_80": "TIME_LIMIT_80 in",
        "--mail-user=<you>@example.org": "no address",
        "module load cuda": "no modules",
        "--time=5": "after the first command, on line 14",
        'cd "$(dirname "$0")"': "a copy",
        "[ -e done ] || sbatch job.sh": "needs Slurm",
        "python\N{NO-BREAK SPACE}train.py": "no-break space",
        "python train.py \\ ": "not continued",
    }
    request = read(script(*ignored, "# SBATCH lines come first"))
    assert len(request.notes) == len(ignored)
    for number, (note, words) in enumerate(zip(request.notes, ignored.values(), strict=True), start=2):
        assert note.startswith(f"line {number}: ")
        assert words in note
    assert (request.ram, request.cpus, request.time, request.name) == (None, None, None, "second")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-N 2", "one machine"),
        ("-n 8 --ntasks-per-node=4", "several nodes"),
        ("#SBATCH hetjob", "heterogeneous"),
        ("--gres=gpu:a100:1,gpu:v100:1", "both a100 and v100"),
        ("-d afternotok:3", "no 'afternotok'"),
        ("-d afterok:3?afterok:4", "one of several"),
        ("--container-image=x", "no option --container-image"),
        ("--test-only", "would not run"),
        ("--mem-per=1G", "--mem-per-cpu or --mem-per-gpu"),
        ("#SBATCH \N{EN DASH}time=5", "en dash"),
        ("-t\N{NO-BREAK SPACE}5", "no-break space"),
        ("-J \N{LEFT DOUBLE QUOTATION MARK}a\N{RIGHT DOUBLE QUOTATION MARK}", "quotation mark"),
        ("#GPUD --mem 4G", "no option --mem"),
        ("#GPUD --time 30", "no unit"),
        ("#GPUD --name a b", "'b' is not an option"),
        ("#GPUD --file tasks", "cannot have --file"),
    ],
)
def test_what_would_run_wrongly_is_refused_with_its_line(read, line, words):
    with pytest.raises(Refusal, match=r"cannot submit job\.sh, line 3: ") as refused:
        read(script("-c 2", line))
    assert words in refused.value.message
    assert refused.value.hint


def test_a_script_for_several_nodes_runs_as_on_one_when_asked(read):
    request = read(script("-N2 -n8 --ntasks-per-node=4 --gpus-per-task=1"), "--nodes", "1")
    assert (request.gpus, request.cpus, request.nodes) == ((4, None), 4, None)


def test_a_scripts_array_does_not_cut_a_grid_short(read):
    with pytest.raises(Refusal, match="only some of the grid"):
        read(script("-a 0-1"), "--param", "lr=1,2,3")
    assert read(script("#GPUD --param lr=1 --param seed=0-4"), "--param", "lr=2").param == ["seed=0-4", "lr=2"]


def test_what_follows_the_file_is_the_scripts(read):
    request = read(script("-G1 -t5"), arguments=["--time", "1h"])
    assert (request.command, request.time) == ([b"job.sh", b"--time", b"1h"], 300)
    assert request.notes == ["warning: --time goes to job.sh, which reads no arguments"]
    assert read(script("-G1", body='train "$@"'), arguments=["--", "-n", "2"]).command == [b"job.sh", b"-n", b"2"]
    assert options.parse(["submit", "--script=a", "-n"]) == options.parse(["submit", "--script", "a", "-n"])


@pytest.mark.parametrize(
    ("data", "words"), [(b"", "no command"), (b"#SBATCH -c1\n", "no command"), (b"a\0", "not text")]
)
def test_what_is_no_script_is_refused(read, data, words):
    with pytest.raises(Refusal, match=words):
        read(data)


NAMES = "gres gpus tres-per-task nodes mem time array begin signal dependency output export nice mail-type"
WORDS = "0 1 13 999999999 gpu cpu a100 now week afterok B USR1 G j"
PIECES = [*WORDS.split(), *"-+:,=%@/._?\\'\" \N{SUPERSCRIPT TWO}"]


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(NAMES.split()), st.lists(st.sampled_from(PIECES), max_size=5).map("".join))
def test_any_value_is_taken_or_refused_with_its_line(read, name, value):
    try:
        said = read(script(f"--{name}={value}")).notes
    except Refusal as refusal:
        said = [refusal.message]
    assert all("line 2: " in text or "no GPU" in text for text in said)
