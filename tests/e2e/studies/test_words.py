"""Errors as JSON, `help`, Tab, and what `gpuctl shell` shows, in real shells."""

import json
import shutil
import signal
from contextlib import contextmanager

import pexpect
import pytest

from tests.support.harness import BIN, PATIENCE, as_user, finish, need_program, need_root


def error_of(result, status):
    assert result.returncode == status, result.stderr
    (line,) = result.stdout.splitlines()
    error = json.loads(line)["error"]
    assert error.keys() == {"code", "message", "hint"}
    assert error["message"] in result.stderr
    assert error["hint"]
    return error["code"]


def test_under_json_an_error_is_json_too(gpud):
    assert error_of(gpud.ctl("ls", "--json"), 1) == "away"
    gpud.start(1)
    assert error_of(gpud.ctl("show", "7", "--json"), 1) == "unknown"
    assert error_of(gpud.ctl("wait", "--json", "7"), 125) == "unknown"
    assert error_of(gpud.ctl("submit", "--json", "no-such-program"), 127) == "not-found"
    assert error_of(gpud.ctl("show", "--json"), 2) == "usage"  # typer's own
    assert error_of(gpud.ctl("logs", "1", "--json"), 2) == "usage"
    theirs = gpud.ctl("submit", "-n", "9", "echo", "--json")
    assert (theirs.returncode, theirs.stdout) == (1, "")


def test_help(gpud):
    assert "Install a Jupyter kernel" in gpud.ok("help", "kernel", "install")
    assert gpud.ok("help", "show") == gpud.ok("show", "--help")
    assert gpud.ctl("help", "run", "true").returncode == 2


def tab(gpud, line, shell="bash", **options):
    """As typer's script for that shell asks."""
    words = line.split(" ")
    asking = {"_GPUCTL_COMPLETE": f"complete_{shell}", "_TYPER_COMPLETE_ARGS": f"gpuctl {line}"}
    asking |= {"COMP_WORDS": "\n".join(["gpuctl", *words]), "COMP_CWORD": str(len(words))}
    result = gpud.ctl(env=gpud.env | asking, **options)
    assert not result.stderr
    return [each.partition("\t")[0] for each in result.stdout.splitlines() if each]


def test_tab_offers_the_jobs_that_suit_the_verb(gpud):
    need_root()
    assert tab(gpud, "cancel ") == []
    gpud.start("mixed", socket_mode="0666")
    gpud.await_state(gpud.submit("true"), "done")
    gpud.hold()
    gpud.submit("--hold", "true")
    stranger = as_user(61001)
    gpud.hold(user=stranger)

    assert tab(gpud, "show ") == ["3", "2", "1", "last", "4"]
    assert tab(gpud, "logs -f ") == ["3", "1", "last"]
    assert tab(gpud, "retry ") == ["1", "last"]
    assert tab(gpud, "exec ") == ["2", "last"]
    assert tab(gpud, "cancel 3 ") == ["2", "last", "4"]
    assert tab(gpud, "cancel ", user=stranger) == ["4", "last"]
    assert tab(gpud, "wait ", user=stranger) == ["4", "last", "3", "2"]
    assert tab(gpud, "submit --after 2,l") == ["2,last"]
    assert tab(gpud, "run -n 2 --type ") == ["a100", "l40s", "t4"]
    assert tab(gpud, "run --type=t4,A", "fish") == ["--type=t4,A100"]
    assert tab(gpud, "run python --type ") == []

    gpud.daemon.send_signal(signal.SIGSTOP)
    assert tab(gpud, "show ") == []


@contextmanager
def terminal(gpud, name, argv):
    """A program on a terminal, for a user whose shell is `name`, and whose home is the test's folder."""
    need_program(name)
    env = {key: value for key, value in gpud.env.items() if not key.startswith(("XDG_", "ZDOTDIR", "PROMPT", "PS1"))}
    env |= {"HOME": str(gpud.folder), "SHELL": shutil.which(name), "TERM": "xterm"}
    # Without this folder, fish would begin to read every man page.
    (gpud.folder / ".local/share/fish/generated_completions").mkdir(parents=True, exist_ok=True)
    child = pexpect.spawn(argv[0], argv[1:], env=env, cwd=gpud.folder, encoding="utf-8", timeout=PATIENCE)
    child.delaybeforesend = None
    child.ptyproc.delayafterclose = 0
    try:
        yield child
    finally:
        child.close(force=True)


# Each rebuilds the prompt before every command, as themes do, and shows the last status in it.
RC_FILES = {
    "bash": (".bashrc", "PROMPT_COMMAND='PS1=\"mine $?> \"'\n"),
    "zsh": (
        ".zshrc",
        "theme() { PS1='mine %?> ' }\nprecmd_functions=(theme)\nautoload -U compinit && compinit -u -D\n",
    ),
    "fish": (".config/fish/config.fish", 'function fish_prompt; echo -n "mine $status> "; end\n'),
}
LOAD_COMPLETION = {
    "bash": 'eval "$(_GPUCTL_COMPLETE=source_bash gpuctl)"',
    "zsh": 'eval "$(_GPUCTL_COMPLETE=source_zsh gpuctl)"',
    "fish": "env _GPUCTL_COMPLETE=source_fish gpuctl | source",
}


def write_rc(gpud, name, more=""):
    path, text = RC_FILES[name]
    (gpud.folder / path).parent.mkdir(parents=True, exist_ok=True)
    (gpud.folder / path).write_text(text + more)


@pytest.mark.parametrize(
    "name", ["bash", *(pytest.param(name, marks=pytest.mark.programs) for name in ("zsh", "fish"))]
)
def test_a_shell_shows_its_gpu_and_completes(gpud, name):
    first = gpud.start("mixed").hold()
    gpud.submit("--hold", "--name", "\\$(touch ran) `touch ran` '\"; touch ran", "true")
    write_rc(gpud, name, LOAD_COMPLETION[name])
    with terminal(gpud, name, [str(BIN / "gpuctl"), "shell", "--gpu-ids", "1", "--time", "2h"]) as shell:
        shell.expect_exact("this shell is job 3, and holds GPU 1 until you exit, for at most 2h")
        shell.expect_exact("(gpu 1) mine 0> ")
        shell.sendline("env | grep -i -e ZDOTDIR -e _gpud_; sh -c 'exit 7'")
        shell.expect_exact("(gpu 1) mine 7> ")
        assert ("ZDOTDIR=" in shell.before, "(gpu 1) (gpu" in shell.before + shell.after) == (False, False)

        shell.sendline("gpuctl update 2 --type=l4\t")
        shell.expect_exact("(gpu 1) mine 0> ")
        shell.sendline("gpuctl cancel 2\t")
        gpud.await_state(2, "cancelled")
        assert gpud.job(2)["demand"]["type"] == "l40s"
        assert not (gpud.folder / "ran").exists()
        shell.sendline("gpuctl show la\t --json >shown; exit 5")
        shell.expect_exact("job 3 has ended, and has given back GPU 1")
        assert shell.wait() == 5
    assert json.loads((gpud.folder / "shown").read_text())["id"] == 3
    finish(first)


def test_the_mark_can_be_turned_off_and_the_last_line_is_true(gpud):
    gpud.start(1)
    write_rc(gpud, "bash", "GPUD_NO_PROMPT=1\n")
    with terminal(gpud, "bash", [str(BIN / "gpuctl"), "shell"]) as shell:
        shell.expect_exact("mine 0> ")
        assert "(gpu" not in shell.before
        shell.sendline("nohup sleep 1000 >/dev/null 2>&1 & exit")
        shell.expect_exact("job 1 keeps its GPUs")
        shell.expect_exact("the shell of job 1 has ended")
