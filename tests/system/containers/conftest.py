import pytest

from tests.system.containers import support


@pytest.fixture
def docker(box):
    """The server, with dockerd and the image `box`."""
    support.start_docker(box, live_restore=True)
    return box
