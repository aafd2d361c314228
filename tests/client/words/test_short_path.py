"""The short path agrees with the libraries that it goes round."""

import subprocess
import sys

import msgpack
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from typer.main import get_command

from gpuctl.cli import app
from gpuctl.cli.verbs import jobs, starting
from gpuctl.client import options
from gpuctl.protocol import smallpack
from tests.support.harness import GPUCTL

COMMAND = get_command(app.app)
TEXTS = st.sampled_from(["2", "x", "", "-", "--", "-n", "--json", "a=b", "=", "-h"])
MISTAKES = st.sampled_from(["--", "-", "", "x", "-x", "-h", "-n", "-n=2", "--json=1", "--name", "--gpu", "--mine"])


@st.composite
def written(draw, option):
    """One option, in any of the ways in which it may be typed."""
    flag = draw(st.sampled_from(option.flags))
    if option.read is None:
        return [flag]
    text = draw(TEXTS)
    if draw(st.booleans()):
        return [flag, text]
    return [f"{flag}={text}"] if flag.startswith("--") else [flag + (text or "2")]


@st.composite
def command_lines(draw):
    """The arguments, and whether they are sure to be valid. About one in five has a stray word."""
    verb = draw(st.sampled_from(list(options.OPTIONS)))
    chosen = draw(st.lists(st.sampled_from(options.OPTIONS[verb]).flatmap(written), max_size=5))
    words = [word for option in chosen for word in option]
    if verb in options.TAKE_COMMAND:
        words += [draw(st.sampled_from(["--", "python"])), *draw(st.lists(TEXTS, max_size=3))]
    elif verb in ("show", "logs"):
        words.append("12")
    elif verb in ("release", "wait", "cancel"):
        operands = draw(st.lists(st.sampled_from(["0", "1,2"]), min_size=verb == "wait", max_size=2))
        words = [*operands[:1], *words, *operands[1:]]
    is_valid = draw(st.integers(0, 4)) < 4
    if not is_valid:
        words.insert(draw(st.integers(0, len(words))), draw(MISTAKES))
    return [verb, *words], is_valid


def read_by_typer(arguments):
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        for module in (starting, jobs):
            patch.setattr(module, "dispatch", lambda *call: calls.append(call))
        COMMAND.main(list(arguments), standalone_mode=False)
    ((verb, texts, words),) = calls
    return verb, {name: text for name, text in texts.items() if text not in (None, False, [], ())}, list(words)


def test_what_the_short_parser_takes_typer_reads_alike():
    compared, left_to_typer = [], []

    @settings(max_examples=800, deadline=None)
    @given(command_lines())
    @example((["run", "-n", "2", "--name", "--", "--", "x", "-n", "--"], True))
    def check(drawn):
        arguments, is_valid = drawn
        short = options.parse(arguments)
        if short is None:
            assert not is_valid
            left_to_typer.append(arguments)
        else:
            assert read_by_typer(arguments) == short
            compared.append(short)

    check()
    assert len(compared) > 3 * len(left_to_typer) > 0
    assert {verb for verb, _, _ in compared} == options.OPTIONS.keys()
    assert sum(len(texts) > 1 for _, texts, _ in compared) > len(compared) / 4


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(1 << 63), (1 << 63) - 1)
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
)


@given(values)
@example(["x" * 300, "x" * 70000, b"x" * 300, b"x" * 70000, [0] * 70000, dict.fromkeys(map(str, range(20)))])
def test_smallpack_is_msgpack(value):
    assert repr(msgpack.unpackb(smallpack.packb(value))) == repr(value)
    assert repr(smallpack.unpackb(msgpack.packb(value))) == repr(value)


@given(st.binary())
def test_smallpack_takes_nothing_that_msgpack_refuses(data):
    try:
        value = smallpack.unpackb(data)
    except (ValueError, TypeError):
        return
    assert repr(value) == repr(msgpack.unpackb(data, strict_map_key=False))


@pytest.mark.parametrize(
    "arguments",
    ["run -n 1 --time 1h -- true", "submit -o out true", "request", "ls", "show 1", "logs 1", "wait 1", "cancel 1"],
)
def test_it_loads_nothing_slow(gpud, arguments):
    def imports(*argv):
        lines = gpud.run([sys.executable, "-X", "importtime", *argv], stdout=subprocess.DEVNULL).stderr.splitlines()
        return {line.rpartition("|")[2].strip() for line in lines}

    gpud.start(1).ok("submit", "--wait", "-o", "first", "true")
    loaded = imports(GPUCTL, *arguments.split()) - imports("-c", "pass")
    assert "gpuctl.client.connection" in loaded
    light = {"__future__", "_ctypes", "_socket", "errno", "gc", "resource", "select"}
    assert {name for name in loaded if not name.startswith("gpuctl")} <= light
    assert not loaded & {"gpuctl.client.when", "gpuctl.views.bookings"}
