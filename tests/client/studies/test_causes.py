"""Telling from the end of a log why a job failed."""

import pytest

from gpuctl.client.triage import causes

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.18 GiB"


def traceback(error, source="main()"):
    return f'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    {source}\n{error}\n'


@pytest.mark.parametrize(
    ("log", "key"),
    [
        (traceback(OOM), "cuda-oom"),
        (" 10%|#   | 1/10\r" + traceback(f"\x1b[1;35m{OOM}\x1b[0m"), "cuda-oom"),
        (
            traceback("jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate"),
            "cuda-oom",
        ),
        (traceback("cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8,000 bytes"), "cuda-oom"),
        (
            f"[rank1]: {OOM}\n" + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "),
            "cuda-oom",
        ),
        (
            traceback(OOM) + "\nThe above exception was the direct cause of it:\n\n" + traceback("RuntimeError: x"),
            "cuda-oom",
        ),
        (traceback(OOM) + "halving the batch\n" + traceback("KeyError: 'lr'"), "KeyError: 'lr'"),
        (traceback("KeyError: 'lr'", source="except torch.OutOfMemoryError:"), "KeyError: 'lr'"),
        (traceback("numpy._core._exceptions._ArrayMemoryError: Unable to allocate 7.28 TiB"), "ram"),
        (traceback("OSError: [Errno 28] No space left on device"), "disk"),
        (traceback("ValueError: loss is nan at step 120 in conv1"), "ValueError: loss is nan at step N in conv1"),
        (
            "usage: train.py\ntrain.py: error: unrecognized arguments: --rl\n",
            "train.py: error: unrecognized arguments: --rl",
        ),
        ("epoch 3, test error: 0.12\n", None),
        ("", None),
    ],
)
def test_a_log(log, key):
    found = causes.in_log(log)
    assert (found and found.key) == key


def test_what_a_cause_picks():
    lr, size, frame = (causes.Cause(key, key) for key in ("KeyError: 'lr'", "KeyError: 'size'", "RuntimeError: frame"))
    present = [causes.CUDA_OOM, lr, size, frame]
    assert causes.matching(present, "OOM") == causes.matching(present, "out of memory") == [causes.CUDA_OOM]
    assert causes.matching(present, "keyerror") == [lr, size]
    assert causes.matching(present, "ram") == causes.matching(present, "time") == causes.matching(present, "") == []
    assert [causes.shortest_text(present, each) for each in present] == ["cuda-oom", lr.key, size.key, "RuntimeError"]
