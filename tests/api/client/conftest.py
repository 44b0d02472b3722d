import pytest
from clients import client_package
from club import build_club


@pytest.fixture(scope="module")
def package(built_once, tmp_path_factory):
    """The club's client package, for no role."""
    with client_package(built_once(build_club), tmp_path_factory.mktemp("app") / "club_client") as module:
        yield module
