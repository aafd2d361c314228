"""How hard the simulation and the fuzz tests try. `make soak` sets SOAK."""

import os

from hypothesis import settings

SOAK = bool(os.environ.get("SOAK"))


def examples(usually):
    return settings(max_examples=usually * (15 if SOAK else 1), print_blob=True)
