import pytest

from tests.support.cuda_site import Site
from tests.support.driver import OUT_OF_MEMORY


@pytest.fixture
def site(gpud, make_driver):
    """One GPU, and a daemon that the test has yet to start."""
    site = Site(gpud, make_driver(1))
    yield site
    assert OUT_OF_MEMORY not in site.driver.results("Restore"), "a restore was tried without room"
