import gc
import os
import shutil
from contextlib import ExitStack
from functools import cache

import pytest
from hypothesis import HealthCheck, settings
from projects import SHOP, Scratch

from forge_dagster.sql.engine import Engine
from forge_dagster.store.warehouse.base import Warehouse

# As the command line does: most objects are those of imports.
gc.set_threshold(200_000, 20, 20)
os.environ.update(DAGSTER_DISABLE_TELEMETRY="1", GX_ANALYTICS_ENABLED="false")
# On data this small, a full build would always be the cheaper way.
os.environ["FORGE_INCREMENTAL"] = "always"
# Whoever runs the tests has an identity, keys and a branch of their own.
os.environ.update(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1")
for name in [name for name in os.environ if name.startswith(("GIT_AUTHOR_", "GIT_COMMITTER_", "FORGE_BRANCH"))]:
    del os.environ[name]

# pytest --hypothesis-profile long searches with new seeds, and for much longer.
QUICK = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("quick", max_examples=20, derandomize=True, **QUICK)
settings.register_profile("long", max_examples=int(os.environ.get("EXAMPLES", "1000")), derandomize=False, **QUICK)
settings.load_profile("quick")


@pytest.fixture
def scratch(tmp_path):
    return Scratch(tmp_path / "project")


@pytest.fixture
def shop(scratch):
    """orders -> sales -> towns <- people"""
    return scratch.write(SHOP)


def _build_shop(scratch):
    scratch.write(SHOP).build()


@pytest.fixture
def built_shop(built):
    """The shop after its first build."""
    return built(_build_shop)


@pytest.fixture(scope="session")
def built_once(tmp_path_factory):
    """Returns the project that a function sets up, calling that function only once. Tests must not change it."""

    @cache
    def build(set_up):
        project = Scratch(tmp_path_factory.mktemp(set_up.__name__) / "project")
        set_up(project)
        return project

    return build


@pytest.fixture
def built(built_once, tmp_path_factory):
    """Returns such a project for a test that changes it. With `def towns(scratch)`, call `built(towns)`.

    Its files are put back after the test. A copy elsewhere would have to rewrite its Iceberg catalog.
    """
    with ExitStack() as restoring:

        def borrow(set_up):
            folder = built_once(set_up).root.parent
            backup = shutil.copytree(folder, tmp_path_factory.mktemp("backup") / "files", symlinks=True)
            restoring.callback(backup.rename, folder)
            restoring.callback(folder.rename, backup.with_name("after the test"))
            return Scratch(folder / "project")

        yield borrow


@pytest.fixture
def engine(tmp_path):
    with Engine(Warehouse(tmp_path)) as engine:
        yield engine
