import subprocess

import pytest
from projects import BIN, ORDERS, TOTAL
from things import HR, declare_staff, deliver

from forge_dagster import ForgeError, Project


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def branched(shop):
    shop.commit()
    shop.build()
    return shop.switch("trial", new=True)


def test_a_branch_builds_what_differs_and_leaves_production_alone(branched):
    warehouse = branched.root / ".forge/warehouse"
    before = files(warehouse)
    branched.edit("transforms/towns.sql", "AS total", "AS total, count(*) AS sales").edit(
        "transforms/parameters.yaml", "rate: 1", "rate: 2"
    )
    built = branched.build()
    assert (built.having("built"), built.report.branch) == ({"towns"}, "trial")
    new = files(warehouse).items() - before.items()
    assert {path.relative_to(warehouse).parts[2:4] for path, _ in new} == {("datasets", "towns")}
    branched.write({"data/orders/2.csv": ORDERS + "4,1,1.00,paid\n"}).build()
    assert branched.value(TOTAL) == 50
    assert branched.project.catalog().load_table("datasets.towns").scan().to_arrow().num_columns == 3
    assert {path: time for path, time in files(warehouse).items() if "branches" not in path.parts} == before
    main = branched.main
    assert (main.value(TOTAL), main.value("SELECT count(*) FROM forge.deliveries")) == (24, 2)
    assert main.project.catalog().load_table("datasets.towns").scan().to_arrow().num_columns == 2
    [listed] = main.project.branches()
    assert (listed.name, listed.datasets) == ("trial", ["orders", "raw.orders", "sales", "towns"])
    main.project.delete_branch("trial")
    assert (main.project.branches(), files(warehouse), branched.value(TOTAL)) == ((), before, 24)


def test_a_branch_keeps_the_state_that_it_began_on(branched):
    branched.build()
    branched.write({"data/orders/2.csv": ORDERS + "4,1,1.00,paid\n"}).main.build()
    assert (branched.value(TOTAL), branched.main.value(TOTAL)) == (24, 25)
    assert branched.project.branches()[0].behind
    branched.build()
    assert branched.rows("SELECT number FROM forge.deliveries WHERE source = 'orders'") == [(1,), (2,)]
    assert branched.value(TOTAL) == 25
    assert branched.project.verify().ok


@pytest.mark.slow
def test_a_detached_head_builds_apart_unless_told_otherwise(branched):
    branched.git("switch", "-q", "--detach")
    branched.edit("transforms/parameters.yaml", "rate: 1", "rate: 2")
    assert "on the data branch HEAD" in branched.forge("build").stdout
    assert "24.00" in branched.forge("query", TOTAL, "--branch=main").stdout
    branched.forge("build", "--branch", "main")
    assert "48.00" in branched.forge("query", TOTAL, env={"FORGE_BRANCH": "main"}).stdout
    assert 'Did you mean "main"' in branched.forge("build", "--branch", "mian", status=2).stderr
    assert "production" in branched.forge("branch", "delete", "main", status=2).stderr
    assert "no Git branch" in branched.forge("branch", "list").stdout


def test_a_repository_that_git_refuses_does_not_pass_for_production(branched):
    (branched.root / ".git/config").write_text("[broken")
    with pytest.raises(ForgeError, match="Git cannot tell the branch"):
        branched.project.build()


def test_a_branch_does_not_wait_for_production(branched):
    with Project.open(branched.root, branch="main")._workspace.store.locked():
        assert (
            subprocess.run([BIN / "forge", "build"], cwd=branched.root, capture_output=True, timeout=120).returncode
            == 0
        )


@pytest.mark.slow
def test_decisions_on_a_branch_stay_there(scratch):
    deliver(declare_staff(scratch), hr=f"{HR} a,1,n,t,,D1 b,1,n,t,,D2").commit()
    scratch.build()
    [(conflict,)] = scratch.rows("SELECT id FROM forge.conflicts")
    scratch.switch("trial", new=True).project.resolve_conflict(conflict, choose="D2", reason="Trying")
    scratch.build()
    assert not scratch.rows("FROM forge.conflicts")
    main = scratch.main
    assert not main.build().having("built")
    assert not main.rows("FROM forge.decisions")
    main.project.resolve_conflict(conflict, choose="D1", reason="For real")
    assert [each.rows("SELECT id, reason FROM forge.decisions") for each in (scratch, main)] == [
        [(1, "Trying")],
        [(1, "For real")],
    ]
