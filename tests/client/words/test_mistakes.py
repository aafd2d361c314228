"""A mistake is answered with its cause and the next step."""

import os
import re
import shlex

import pytest

from gpuctl.cli import mistakes
from gpuctl.cli.words import other_tools, scanning
from gpuctl.client import options
from gpuctl.client.batch import logpath
from gpuctl.protocol.wire import Refusal


def read(line):
    """As `main` does, up to the point at which it would act."""
    arguments = shlex.split(line)
    if parsed := options.parse(arguments):
        return options.read_job(*parsed)
    return mistakes.refuse(arguments)


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("reserve --from thu 09:00 --time 1h", '--from "thu 09:00"'),
        ("reserve --from=thu 9:30 pm --time 1h", '--from "thu 9:30 pm"'),
        ("reserve --from in 90 min --time 1h", '--from "in 90 min"'),
        ("update --until 7 Jan 17:00 R1", '--until "7 Jan 17:00"'),
        ("drain --from thu 09:00 0", '--from "thu 09:00"'),
        ("history --since 2h ago", '--since "2h ago"'),
        ("submit --begin thu 09:00 -- true", '--begin "thu 09:00"'),
        ("submit --begin tomorrow 9am -n 2 true", '--begin "tomorrow 9am"'),
        ("reserve --from now --to 17:00", "--until"),
        ("run -n 2 --begin 22:00 true", "`gpuctl submit --begin WHEN`"),
        ("reserve --cancel R1", "`gpuctl cancel R1`"),
        ("submit --reservation=R1 true", "your jobs use your booking without being told to"),
        ("book -n 2", "`gpuctl reserve`"),
        ("bookings", "`gpuctl reserve --list`"),
    ],
)
def test_the_hint_names_the_next_step(line, hint):
    with pytest.raises(Refusal) as caught:
        read(line)
    assert caught.value.code == "usage"
    assert hint in caught.value.hint


@pytest.mark.parametrize(
    "line",
    [
        "drain --from 'thu 09:00' 0 1",
        "drain --from +1h 0",
        "update --until 17:00 R1",
        "reserve --from now --time 1h --reason --to",
        "run --misspelt train --begin 3",
        "run --misspelt -- --begin",
    ],
)
def test_other_words_are_left_to_typer(line):
    assert read(line) is None


def test_a_command_may_be_named_as_a_day_is():
    assert read("submit --begin 22:00 sat problem.cnf").command == [b"sat", b"problem.cnf"]


def test_a_log_folder_of_another_users_is_named(monkeypatch):
    other = os.geteuid() + 1
    monkeypatch.setattr(logpath, "_owners", lambda _: [(b"/nowhere/.local", other), (b"/nowhere", os.geteuid())])
    monkeypatch.setattr(logpath, "_account_home", lambda: b"")
    with pytest.raises(Refusal) as caught:
        logpath.prefix({b"HOME": b"/nowhere"})
    assert caught.value.message == f"cannot choose a log: /nowhere/.local belongs to another user, uid {other}"


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("squeue -u me", "`gpuctl ls`"),
        ("kill -9 12", "`gpuctl cancel ID`"),
        ("unsuspend 12", "`gpuctl resume ID`"),
        ("help scancel", "`gpuctl cancel ID`"),
        ("kernel list", "`jupyter kernelspec list`"),
        ("env A=1 python train.py", "`gpuctl run -- env ...`"),
        ("-n 2 run true", "put the command first"),
        ("submit -n 2 --mem 64G true", "--ram"),
        ("submit --gres=gpu:a100:2 true", "`-n 2 --type a100`"),
        ("shell --gres gpu:4", "`-n 4`"),
        ("run --gres=gpu:1g.10gb true", "`-n 1 --type 1g.10gb`"),
        ("run --gres=license:2 true", "give the number of GPUs with -n"),
        ("run --gpu 0 true", "--gpu-ids"),
        ("run -c8 true", "`--cpus 8`"),
        ("run -t 90 true", "--time"),
        ("submit -J 'my job' true", "`--name 'my job'`"),
        ("submit --dependency=afterok:12:13 true", "`--after 12,13`"),
        ("run -d afterany:12 true", "`gpuctl submit --after-any 12`"),
        ("run -d python train.py", "`gpuctl submit`"),
        ("submit --detach true", "detached already"),
        ("submit --misspelt 1 --partition gpu -- true", "one queue"),
        ("run --timeout 1h true", "--max-wait"),
        ("run --array 0-9 true", "`gpuctl submit --array`"),
        ("run -it bash", "your terminal"),
        ("kernel install --mem 8G", "--ram"),
        ("logs 12 -n 5", "--tail"),
        ("cancel -9 12", "--force"),
        ("exec -it 12 bash", "your terminal"),
    ],
)
def test_the_words_of_other_tools_point_to_gpuctls(line, hint):
    test_the_hint_names_the_next_step(line, hint)


@pytest.mark.parametrize("line", ["suspend 12 --wait", "exec 12 python -t", "sumbit true", "lst", "help run"])
def test_what_is_right_or_only_mistyped_gets_no_such_hint(line):
    assert read(line) is None


def test_every_command_in_a_hint_exists():
    tables = [other_tools.VERBS, other_tools.KERNEL_VERBS, other_tools._OF_JOBS, *other_tools._OF_VERBS.values()]
    commands = {found for table in tables for hint in table.values() for found in re.findall("`gpuctl (.*?)`", hint)}
    assert len(commands) > 30
    for command in commands:
        verb, words = scanning.split_verb(command.split())
        if verb.startswith("-"):
            verb, words = "", [verb]
        assert scanning.typer_command(verb), command
        assert {flag for flag, _ in scanning.scan(verb, words).options} <= scanning.flags_of(verb).keys(), command
    assert not other_tools.VERBS.keys() & scanning.typer_command("").commands.keys()


@pytest.mark.parametrize(
    ("line", "counts"),
    [
        ("show 12 --json", True),
        ("--json ls", True),
        ("squeue --json", True),
        ("submit -n 2 --json python train.py", True),
        ("submit --misspelt 1h --json -- true", True),
        ("exec --json 12 true", True),
        ("submit python train.py --json", False),
        ("submit --share python --json -- x", False),
        ("run -n 2 -- --json", False),
        ("submit --misspelt python --json", False),
        ("submit --name --json true", False),
        ("history --name --json", False),
        ("exec 12 cat --json", False),
    ],
)
def test_only_gpuctls_own_json_counts(line, counts):
    assert scanning.asks_for_json(line.split()) == counts
