"""Where tools/programs has put PyTorch and the launchers."""

from pathlib import Path

from tests.support.harness import need

BUILD = Path(__file__).parents[2] / "build"
LAYER, CONDA, APPTAINER = BUILD / "programs", BUILD / "conda", BUILD / "apptainer"
ENV = LAYER / "opt/env"
TRAIN = Path(__file__).with_name("train.py")


def need_programs():
    need((ENV / "installed").exists(), "PyTorch and the launchers; `make test-programs` installs them")
