"""Sharers for the tests here. The first argument names a framework.

It prints its pid. Each line on stdin is then a number of bytes to take and keep, and is answered with "taken", or with
"refused" if the framework says that it is out of memory.
"""

import os
import sys


def with_jax():
    import jax.numpy

    return lambda size: jax.numpy.zeros(size // 4, dtype="float32").block_until_ready()


def with_cupy():
    import cupy

    return lambda size: cupy.empty(size, dtype="uint8")


def with_torch():
    import torch

    return lambda size: torch.empty(size, dtype=torch.uint8, device="cuda")


def with_torch_and_its_fraction():
    import torch

    torch.cuda.set_per_process_memory_fraction(float(os.environ.get("GPUD_MEMORY_FRACTION", "1")))
    return with_torch()


def main():
    take = globals()[f"with_{sys.argv[1]}"]()
    kept = [take(1024)]
    print(os.getpid(), flush=True)
    for line in sys.stdin:
        try:
            kept.append(take(int(line)))
        except Exception as error:
            is_refusal = "out of memory" in str(error).lower() or "RESOURCE_EXHAUSTED" in str(error)
            print("refused" if is_refusal else repr(error), flush=True)
        else:
            print("taken", flush=True)


if __name__ == "__main__":
    main()
