"""The commands of docs/agents.md, run as they are written."""

import json
import re
from pathlib import Path

import pytest

from tests.support.harness import need_program

pytestmark = pytest.mark.programs

GUIDE = Path(__file__).parents[2] / "docs/agents.md"
TRAIN = """
import os, pathlib, sys
tried = pathlib.Path(f"tried-{os.environ.get('GPUD_TASK_ID')}")
if "256" in sys.argv and not tried.exists():
    tried.touch()
    sys.exit("torch.OutOfMemoryError: CUDA out of memory.")
print("trained with", *sys.argv[1:])
"""


def test_a_script_can_follow_the_guide(gpud):
    need_program("jq")
    (gpud.folder / "train.py").write_text(TRAIN)
    script = "".join(re.findall(r"```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL))
    result = gpud.start(1).run(["bash", "-eu", "-c", script])
    assert result.returncode == 0, result.stderr

    gpu, short, state, log, failures, mended, error = result.stdout.splitlines()
    assert json.loads(gpu)["state"] == "free"
    assert (short, state, log) == ("trained with --lr 1e-3", "done", "trained with --lr 3e-4")
    retry = ["gpuctl", "retry", "3", "--cause", "cuda-oom", "--gpu-mem", "20G"]
    assert json.loads(failures) == {"cause": "cuda-oom", "jobs": ["3.1", "3.3"], "retry": retry}
    assert json.loads(mended) == {"done": 2, "failed": 0}
    assert json.loads(error)["code"] == "refused"
    assert gpud.listing()["jobs"] == []
