"""Which branch builds production, where several clones share one store."""

import pytest
from projects import Scratch

from forge_dagster import ForgeError

pytestmark = pytest.mark.shared


def test_a_clone_that_has_only_a_side_branch_master_does_not_build_production(scratch, tmp_path):
    scratch.write({"forge.yaml": "name: t", "transforms/one.sql": "SELECT 1 AS a"}).commit()
    scratch.build()
    scratch.switch("master", new=True).write({"transforms/one.sql": "SELECT 2 AS a"}).commit()
    scratch.build()
    scratch.git("clone", "-q", "--single-branch", "-b", "master", ".", str(tmp_path / "job"))
    with pytest.raises(ForgeError, match="cannot tell whether main or master is the mainline"):
        Scratch(tmp_path / "job").build()
    assert Scratch(tmp_path / "job", "main").value("FROM one") == 1
