import ast
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from datetime import timedelta

import dagster as dg
import pytest
import time_machine
from addresses import table_at_address
from projects import BIN, MORE, ORDERS, REPOSITORY, SHOP, TOTAL, TOWN, Scratch

from forge_dagster import load_definitions
from forge_dagster.store import store
from forge_dagster.store.ledger.ledger import Ledger
from forge_dagster.store.records import now

TABLES = ("raw.orders", "orders", "sales", "towns", "objects.Town", "identity.Town")
WAITING = """
    import pathlib, time
    from forge_dagster import transform

    @transform(reads=["objects.Town"])
    def slow(objects_town):
        pathlib.Path("{0}/began").touch()
        while not pathlib.Path("{0}/go").exists():
            time.sleep(0.02)
        return objects_town
    """


def texts(table):
    return Counter(str({k: v for k, v in row.items() if k != "_arrived_at"}) for row in table.to_pylist())


def contents(scratch):
    project = scratch.project
    return {name: texts(project.query(f"FROM {name}")) for name in TABLES}


def in_iceberg(scratch):
    """Without `catalog()`, which would first bring it up to date."""
    catalog = scratch.project._workspace.store.mirror.catalog.open_in_pyiceberg()
    tables = {name: catalog.load_table(name if "." in name else f"datasets.{name}") for name in TABLES}
    return {name: texts(table.scan().to_arrow()) for name, table in tables.items()}


def at_addresses(scratch):
    return {name: texts(table_at_address(scratch, name).scan().to_arrow()) for name in TABLES}


class Trials:
    """Each starts from the same files in the same place, since Iceberg's paths are absolute."""

    def __init__(self, scratch, fault, command):
        self.scratch, self.fault, self.command = scratch, fault, command
        self.saved = shutil.copytree(scratch.root, scratch.root.with_name("saved"))
        self.server = subprocess.Popen(
            [sys.executable, REPOSITORY / "tests/support/faults.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.old = contents(scratch)
        self.points, said = self.strike(-1)
        self.new = contents(scratch)
        assert self.points > 5, said

    def strike(self, point):
        shutil.rmtree(self.scratch.root)
        shutil.copytree(self.saved, self.scratch.root)
        print(self.scratch.root, self.fault, point, self.command, sep="\t", file=self.server.stdin, flush=True)
        return ast.literal_eval(self.server.stdout.readline())

    def each(self, step):
        struck = 0
        with self.server:
            for point in range(step // 2, self.points, step):
                status, said = self.strike(point)
                assert "Traceback" not in said, (point, said)
                assert status or contents(self.scratch) == self.new, (point, said)
                for view in (contents(self.scratch), in_iceberg(self.scratch), at_addresses(self.scratch)):
                    assert all(view[name] in (self.old[name], self.new[name]) for name in TABLES), point
                struck += bool(status) or "warning: " in said
                yield point
        assert struck > self.points // step // 2


@pytest.fixture
def town(shop):
    many = {"data/orders/0.csv": ORDERS + "".join(f"{n},1,0.00,paid\n" for n in range(10, 40))}
    return shop.write({**SHOP, **many, "ontology/town.yaml": TOWN})


FAULTS = ["kill", "interrupt", "fill_disk", "lock_catalog", "cut_off_catalog"]
posix = pytest.mark.skipif(sys.platform != "linux", reason="the faults are injected by forking")


@posix
@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_any_point_of_a_build_loses_nothing(town, fault):
    town.build()
    town.project.act("note", "Bonn")
    trials = Trials(town.write(MORE), fault, "build")
    for point in trials.each(1 if fault == "kill" else 3):
        town.build()
        assert contents(town) == in_iceberg(town) == at_addresses(town) == trials.new, point
        counts = "SELECT (SELECT count(*) FROM forge.deliveries), count(*) FROM statements.Town WHERE decision = 1"
        assert town.rows(counts) == [(4, 1)], point


@posix
@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "fill_disk"])
@pytest.mark.parametrize("command", ["release", "rollback", "maintain"])
def test_a_fault_leaves_a_release_whole_or_absent(town, command, fault):
    town.release().edit("transforms/sales.sql", "amount\n", "amount * 2 AS amount\n").write(MORE).commit()
    if command != "release":
        town.project.release()
    before, trials = len(town.project.releases()), Trials(town, fault, command)
    for point in trials.each(1 if command == "rollback" else 5):
        moved = len(town.project.releases()) > before
        assert contents(town) == (trials.new if moved else trials.old), point
        if not moved:
            getattr(town.project, command)()
        town.project.maintain()
        assert contents(town) == in_iceberg(town) == at_addresses(town) == trials.new, point


@posix
@pytest.mark.slow
def test_a_first_build_can_be_killed_at_any_point(scratch):
    scratch.source("path: s.csv", {"s.csv": "v\na\n"})
    with subprocess.Popen(
        [sys.executable, REPOSITORY / "tests/support/faults.py"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        for point in range(999):
            shutil.rmtree(scratch.root / ".forge", ignore_errors=True)
            print(scratch.root, "kill", point, "build", sep="\t", file=server.stdin, flush=True)
            if not ast.literal_eval(server.stdout.readline())[0]:
                break
            scratch.build()
            assert scratch.project.catalog().load_table("raw.s").scan().to_arrow()["v"].to_pylist() == ["a"]
    assert 10 < point < 998


@pytest.mark.slow
@pytest.mark.parametrize("crash", ["raise MemoryError", "import os; os.abort()", "raise SystemExit(0)"])
def test_a_transform_that_crashes_holds_up_nothing_else(built_shop, crash):
    code = f"from forge_dagster import transform\n@transform(reads=['orders'])\ndef a(orders):\n    {crash}\n"
    shop = built_shop
    shop.write({"transforms/a.py": code, **MORE})
    for _ in range(2):
        shop.forge("build", status=-signal.SIGABRT if "abort" in crash else 1)
    assert shop.value(TOTAL) == 10
    shop.edit("transforms/a.py", crash, "return orders").build()
    assert shop.value("SELECT count(*) FROM a") == 4


def test_files_and_their_folders_are_flushed_before_the_ledger_names_them(shop, monkeypatch):
    flushed, commit = set(), Ledger.commit
    warehouse = shop.root / ".forge/warehouse"

    def checked(self, head, entry, tables, arrived, files):
        named = [warehouse / path for state in tables.values() for path in state.paths]
        named += [next(warehouse.glob(f"deliveries/*/{each.sha256}")) for each in arrived]
        needed = {each for path in named for each in (path, *path.parents) if each.is_relative_to(warehouse)}
        assert {path.stat().st_ino for path in needed} <= flushed
        return commit(self, head, entry, tables, arrived, files)

    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(Ledger, "commit", checked)
    assert len(shop.build().having("built")) == 4


def test_a_failure_of_the_machine_is_tried_again_by_itself(shop, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            store.Store, "add_raw_file", lambda *_: (_ for _ in ()).throw(OSError(28, "No space left on device"))
        )
        assert "No space left" in shop.build(ok=False)["orders"].error
    assert shop.status()["orders"][0] == "failed"
    with time_machine.travel(now() + timedelta(minutes=6)):
        assert shop.status()["orders"][0] == "stale"


@pytest.fixture
def slow_build(town, tmp_path):
    """One that stands in its last transform until it is let go."""
    town.write({"transforms/slow.py": WAITING.format(tmp_path)})
    with subprocess.Popen([BIN / "forge", "build"], cwd=town.root, stdout=subprocess.DEVNULL) as build:
        while not (tmp_path / "began").exists():
            assert build.poll() is None
            time.sleep(0.05)
        build.go = (tmp_path / "go").touch
        yield build
        build.go()


@pytest.mark.slow
def test_what_arrives_during_a_slow_build_leaves_its_dependents_stale(town, slow_build, tmp_path):
    town.write(MORE).project.act("note", "Bonn")
    town.project.backup(tmp_path / "backup")
    slow_build.go()
    assert slow_build.wait(120) == 0
    assert town.status().keys() == {"orders", "sales", "towns", "objects.Town", "slow"}
    town.build()
    assert town.rows("SELECT total, note FROM slow WHERE name = 'Bonn'") == [(5, "seen")]
    restored = Scratch(shutil.copytree(town.root, tmp_path / "restored", ignore=shutil.ignore_patterns(".forge")))
    shutil.copytree(tmp_path / "backup", restored.root / ".forge")
    assert (restored.value(TOTAL), restored.project.verify().ok) == (24, True)
    restored.build()
    assert restored.rows("FROM slow ORDER BY 1") == town.rows("FROM slow ORDER BY 1")


@pytest.mark.slow
@pytest.mark.parametrize("dies", [False, True])
def test_dagster_and_maintain_wait_for_the_command_line_or_its_death(town, slow_build, dies):
    job = load_definitions(town.write(MORE).root).resolve_job_def("forge_build")
    with subprocess.Popen([BIN / "forge", "maintain"], cwd=town.root, stderr=subprocess.PIPE, text=True) as maintain:
        assert "waiting for a build" in maintain.stderr.readline()
        if dies:
            slow_build.kill()
        slow_build.go()
        with dg.DagsterInstance.ephemeral() as instance:
            assert job.execute_in_process(instance=instance).success
        assert maintain.wait(120) == 0
    assert town.rows("SELECT (SELECT count(*) FROM raw.orders), sum(total) FROM slow") == [(35, 10)]
    assert town.project.verify().ok
