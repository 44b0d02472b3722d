from datetime import UTC, datetime

import dagster as dg
import pytest


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as instance:
        yield instance


@pytest.fixture
def built(built):
    """Also brings the copy's Iceberg catalog to its new folder, for which the sensor would otherwise ask for a run."""

    def copy(set_up):
        project = built(set_up)
        project.project.catalog()
        return project

    return copy


@pytest.fixture
def set_today(monkeypatch):
    """Sets the day up to which partitions exist."""

    def set_to(day):
        instant = datetime.fromisoformat(day).replace(tzinfo=UTC)
        monkeypatch.setattr("forge_dagster.dagster.partitions.now", lambda: instant)

    return set_to
