from tests.e2e.suspending.conftest import site  # noqa: F401 (a fixture)
