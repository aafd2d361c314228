"""The forms that Slurm's fields take in other releases, and at sites with other settings."""

import pytest

from gpuctl.protocol.wire import Refusal
from gpuctl.remote.slurm import gres, script, tables


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("0:0", (0, None)),
        ("137:0", (137, None)),
        ("0:9", (None, 9)),
        ("35072", (137, None)),
        ("9", (None, 9)),
        ("", (None, None)),
        ("4294967294", (None, None)),
    ],
)
def test_exit_status(text, status):
    assert tables.exit_status(text) == status


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (tables.exit_status, "0:0:0"),
        (tables.numbers, "1,3,5..."),
        (tables.moment, "2026-01-01T00:00:00"),
        (tables.time_limit, "1h"),
        (tables.number, ""),
    ],
)
def test_an_unknown_form_is_an_error(read, text):
    with pytest.raises(ValueError, match="is not a"):
        read(text)


@pytest.mark.parametrize(
    ("fields", "gpus"),
    [
        ({"tres-per-node": "gpu:2"}, (2, None)),
        ({"tres-per-node": "gres/gpu:2080:3"}, (3, "2080")),
        ({"tres-per-node": "gres/gpu:a100_1g.5gb=2"}, (2, "a100_1g.5gb")),
        ({"tres-per-node": "gres/gpu:a100:1,gres/gpu:h100:2"}, (3, None)),
        ({"tres-per-node": "gres/gpumem:10G,gres/shard:4"}, (0, None)),
        ({"tres-per-task": "cpu=4,gres/gpu=2", "NumTasks": "4", "NumNodes": "2"}, (4, None)),
        ({"tres-per-task": "gres/gpu=1", "NumTasks": "4294967294"}, (1, None)),
        ({"tres-per-job": "gres/gpu:3", "NumNodes": "2"}, (2, None)),
        ({"tres-alloc": "cpu=64,node=2,gres/gpu=8,gres/gpu:a100=8", "NumNodes": "2"}, (4, None)),
    ],
)
def test_gpus_for_each_node(fields, gpus):
    assert gres.for_each_node(dict.fromkeys(gres.COLUMNS, "N/A") | fields) == gpus


def test_a_logs_placeholders_become_slurms():
    assert script.log_pattern("/50%/{name}-{id}-{x}", sweep=False) == "/50%%/%x-%j-{x}"
    assert script.log_pattern("/{id}-{sweep}-{task}-${task}", sweep=True) == "/%A.%a-%A-%a-${task}"
    for path in ("/{id}/log", "/{host}", "/{task:3}"):
        with pytest.raises(Refusal, match="on Slurm"):
            script.log_pattern(path, sweep=True)
