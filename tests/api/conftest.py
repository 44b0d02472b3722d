import pytest
from club import api_of, build_club


@pytest.fixture(scope="module")
def reader(built_once, tmp_path_factory):
    """A client that may see everything, for tests that change nothing."""
    with api_of(built_once(build_club).copy_to(tmp_path_factory.mktemp("club")), "office") as client:
        yield client


@pytest.fixture
def club(built):
    return built(build_club)


@pytest.fixture
def api(club):
    with api_of(club, "office") as client:
        yield client
