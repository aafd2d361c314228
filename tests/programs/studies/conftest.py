import pytest

from tests.programs.studies.support import ENV, MODEL
from tests.support.harness import need


@pytest.fixture(autouse=True)
def activated(gpud):
    need((ENV / "installed").exists(), "submitit and the others; `tools/programs studies` installs them")
    gpud.env |= {"PATH": f"{ENV}/bin:{gpud.env['PATH']}", "HOME": str(gpud.folder)}
    (gpud.folder / "model.py").write_text(MODEL)
