"""Adds up what each user has had of the GPUs. Older use counts for less. scheduler/fairness.py ranks users by it."""

import math
from dataclasses import replace

from gpud.core.state.model import PastUse, Stint

HALF_LIFE = 7 * 24 * 3600.0
FIRST_LENGTH = 4 * 3600.0  # what is expected of a job whose owner has run none
MEMORY = 0.95  # how much each earlier job counts towards a user's usual length, against the next


def faded(seconds: float) -> float:
    """The part of some use that still counts after so long."""
    return math.pow(0.5, max(0, seconds) / HALF_LIFE)


def worth(begun: float, ended: float, gpus: int) -> float:
    """GPU-seconds, as they count at `ended`."""
    return gpus * HALF_LIFE / math.log(2) * (1 - faded(ended - begun))


def with_stint(use: PastUse, stint: Stint, earlier: float = 0) -> PastUse:
    """`earlier` is how long the same run had its GPU before it was last suspended. That has been charged for."""
    return replace(
        use,
        used=use.used * faded(stint.ended - use.at) + worth(stint.begun, stint.ended, len(stint.gpus)),
        at=max(use.at, stint.ended),
        lengths=use.lengths * MEMORY + max(0, stint.ended - stint.begun) + earlier,
        runs=use.runs * MEMORY + 1,
    )


def with_charge(use: PastUse, gpu_seconds: float, at: float) -> PastUse:
    return replace(use, used=use.used * faded(at - use.at) + gpu_seconds, at=max(use.at, at))


def usual_length(use: PastUse) -> float:
    """Of the user's jobs."""
    return (use.lengths + FIRST_LENGTH) / (use.runs + 1)


def with_start(use: PastUse, gpus: int, at: float) -> PastUse:
    return replace(use, served={**use.served, str(gpus): at})
