"""Real JAX, on the CPU, as a sharer. The options that it would start a GPU with come from the same code."""

import json

import pytest

from tests.programs.support import ENV, need_programs

pytestmark = pytest.mark.programs

PROGRAM = """
import json, jax.numpy
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options
print(json.dumps([int(jax.numpy.arange(5).sum()), generate_pjrt_gpu_plugin_options()]))
"""


@pytest.mark.parametrize(
    ("own", "fraction"),
    [({}, 0.053676), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".02"}, 0.02), ({"XLA_CLIENT_MEM_FRACTION": ".03"}, 0.03)],
)
def test_jax_takes_the_shares_fraction_or_the_users_own(gpud, make_driver, own, fraction):
    need_programs()
    gpud.start(driver=make_driver(1))
    command = [ENV / "bin/python", "-c", PROGRAM]
    total, options = json.loads(gpud.ok("run", "--share", "--gpu-mem", "5G", "--", *command, env=gpud.env | own))
    assert (total, options["memory_fraction"], options["preallocate"]) == (10, fraction, False)
