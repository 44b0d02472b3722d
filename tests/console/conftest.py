import pytest
from office import build_office, serving


@pytest.fixture(scope="session")
def shared_office(built_once):
    """For tests that change nothing."""
    return built_once(build_office)


@pytest.fixture(scope="module")
def shared_console(shared_office):
    with serving(shared_office) as client:
        yield client


@pytest.fixture
def office(built):
    return built(build_office)


@pytest.fixture
def console(office):
    with serving(office) as client:
        yield client


@pytest.fixture
def proxy(office):
    with serving(office, proxy=True) as client:
        yield client
