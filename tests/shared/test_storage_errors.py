"""Errors of the bucket that arise while DuckDB reads from it."""

from datetime import timedelta

import pytest

from forge_dagster import ForgeError
from forge_dagster.pipeline import staleness

pytestmark = pytest.mark.shared

FAULTS = {
    "wrong key": ("keys", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "The S3 server .* answered"),
    "no key": ("keys", {"AWS_SECRET_ACCESS_KEY": ""}, "s3://.* needs keys, and AWS_SECRET_ACCESS_KEY is not set"),
    "no profile": ("chain", {"AWS_PROFILE": "gone"}, r"The client .* profile \(gone\) could not be found"),
}


@pytest.fixture
def project(scratch):
    """It has no landing files, so DuckDB is the first to ask the bucket for anything."""
    files = {"transforms/one.sql": "SELECT 1 AS n", "transforms/two.sql": "SELECT n * 2 AS n FROM one"}
    return scratch.write({"forge.yaml": "name: t", **files})


@pytest.mark.parametrize(("credentials", "variables", "message"), FAULTS.values(), ids=FAULTS)
def test_bad_credentials_are_named_and_count_as_a_fault_of_the_machine(
    project, monkeypatch, credentials, variables, message
):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    project.edit("forge.yaml", "region:", f"credentials: {credentials}, region:").build()
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        with pytest.raises(ForgeError, match=f"^{message}"):
            project.value("FROM one")
        built = project.edit("transforms/two.sql", "2", "3").build(ok=False)
        assert "Traceback" not in built["two"].error
    assert project.status()["two"][0] == "failed"
    monkeypatch.setattr(staleness, "RETRY_AFTER", timedelta(0))
    assert project.status()["two"][0] == "stale"


def test_a_query_names_a_file_that_is_missing_from_the_bucket(project):
    project.build()
    store = project.project._workspace.store
    store.warehouse.remove(store.ledger.head().states["one"].paths)
    with pytest.raises(ForgeError, match=r"^No such object: .*/one/.*Run forge verify"):
        project.value("FROM one")
