import pytest
from projects import Scratch
from servers import Postgres, Seaweed
from sites import OnServers, Site


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def seaweed():
    with Seaweed() as server:
        yield server


@pytest.fixture
def new_site(request, monkeypatch):
    def make(rest=False):
        site = Site(request.getfixturevalue("postgres"), request.getfixturevalue("seaweed"), rest)
        for name, value in site.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("AWS_SESSION_TOKEN", raising=False)
        return site

    return make


@pytest.fixture
def scratch(request, tmp_path, new_site):
    """On servers with the SQL catalog, unless it is given `embedded` or `rest`."""
    kind = getattr(request, "param", "sql")
    return (
        Scratch(tmp_path / "project")
        if kind == "embedded"
        else OnServers(tmp_path / "project", new_site(kind == "rest"))
    )
