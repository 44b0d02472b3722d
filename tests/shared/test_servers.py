"""What only a store on servers can meet."""

import json
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import sqlalchemy as sa
from projects import BIN, MANY, MORE, ORDERS, REPOSITORY, SHOP, TOTAL, Scratch
from sites import OnServers

from forge_dagster import ForgeError
from forge_dagster.ingest.landing import bucket
from forge_dagster.store.ledger import migrations
from forge_dagster.store.ledger.ledger import Ledger
from forge_dagster.store.store import Store
from forge_dagster.store.warehouse.s3 import S3

pytestmark = pytest.mark.shared


def elsewhere(project, folder):
    """The same project on a machine that has only its code."""
    return OnServers(shutil.copytree(project.root, folder, ignore=shutil.ignore_patterns(".forge")), project.site)


def fails(project):
    try:
        return next(each.error for each in project.project.build().datasets if each.error)
    except ForgeError as error:
        return str(error)


@pytest.mark.parametrize("moment", ["before", "during", "after"])
def test_the_ledger_goes_away_at_a_commit(shop, postgres, monkeypatch, moment):
    """After it, the transaction stands and the builder cannot know."""
    shop.write(MANY).build()
    append, commit = Ledger._append, Ledger.commit

    def cut_off(self, connection, *rest):
        append(self, connection, *rest)
        postgres.stop()

    def around(self, *arguments):
        if moment == "after":
            commit(self, *arguments)
        postgres.stop()
        return commit(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Ledger, *(("_append", cut_off) if moment == "during" else ("commit", around)))
        try:
            assert "cannot be used" in fails(shop.write(MORE))
            assert "Check the server" in shop.forge("status", status=1).stderr
        finally:
            postgres.start()
    assert shop.value("SELECT count(*) FROM raw.orders") == (55 if moment == "after" else 53)
    shop.build()
    assert shop.rows(f"SELECT count(*), ({TOTAL}) FROM raw.orders") == [(55, 10)]
    assert shop.project.verify().ok


@pytest.mark.parametrize("scratch", ["rest"], indirect=True)
@pytest.mark.parametrize("step", ["commit", "update_catalog"])
def test_s3_and_the_catalog_go_away_at_a_commit(shop, seaweed, monkeypatch, step):
    shop.write(MANY).build()
    original = getattr(Store, step)

    def cut_off(self, head, *rest):
        if "sales" in (
            rest[0].dataset if rest else head.latest[max(head.latest, key=lambda n: head.latest[n].id)].dataset
        ):
            seaweed.stop()
        return original(self, head, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Store, step, cut_off)
        try:
            assert ("cannot be reached" if step == "commit" else "could not follow") in fails(shop.write(MORE))
        finally:
            seaweed.start()
    assert shop.rows(f"SELECT sum(amount), ({TOTAL}) FROM sales") == [(24 if step == "commit" else 10, 24)]
    shop.build()
    assert shop.rows(f"SELECT count(*), ({TOTAL}) FROM raw.orders") == [(55, 10)]
    assert sum(shop.project.catalog().load_table("datasets.sales").scan().to_arrow()["amount"].to_pylist()) == 10
    assert shop.project.verify().ok


def test_a_builder_that_lost_its_lock_publishes_nothing(shop, monkeypatch, tmp_path):
    """Meanwhile another may have removed its files, which no state named."""
    shop.build()
    other, commit = elsewhere(shop.write(MORE), tmp_path / "other"), Ledger.commit

    def overtaken(self, *arguments):
        assert other.project._workspace.store.is_locked()
        shop.site.sql("SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE locktype = 'advisory'")
        assert json.loads(other.forge("maintain", "--json").stdout)["removed_files"] > 0
        return commit(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "commit", overtaken)
        assert "cannot be used" in fails(shop)
    other.build()
    assert (shop.value(TOTAL), shop.project.verify().ok) == (10, True)


def test_a_builder_elsewhere_waits_for_one_that_dies(shop, tmp_path):
    code = "from forge_dagster import transform\nimport pathlib, time\n@transform(reads=['towns'])\ndef a(towns):\n"
    code += f"    pathlib.Path('{tmp_path}/began').touch(); time.sleep(500)\n"
    other = elsewhere(shop, tmp_path / "other")
    with subprocess.Popen([BIN / "forge", "build"], cwd=shop.write({"transforms/a.py": code}).root) as first:
        try:
            while not (tmp_path / "began").exists():
                assert first.poll() is None
                time.sleep(0.1)
            second = subprocess.Popen([BIN / "forge", "build"], cwd=other.write(MORE).root, stderr=subprocess.PIPE)
            assert b"waiting for another build" in second.stderr.readline()
        finally:
            first.kill()
    second.communicate(timeout=200)
    assert (second.returncode, other.value(TOTAL)) == (0, 10)


def test_more_than_a_thousand_landing_files_are_read_once(scratch, tmp_path, monkeypatch):
    scratch.source("path: data/**/*.csv, columns: {n: int}")
    files = {f"data/{n % 3} ä+/{n}.{'CSV' if n % 100 else 'csv'}": f"n\n{n}\n" for n in range(1, 1011)}
    ignored = dict.fromkeys(
        ["data/.old/1.csv", "data/1.csv.part", "data/~$1.csv", "data/1.txt", "data2/1.csv"], "n\n1\n"
    )
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(scratch.site.deliver, *zip(*(files | ignored).items(), strict=True)))
    scratch.build()
    assert scratch.rows("SELECT count(*), sum(n) FROM s") == [(1010, 1010 * 1011 // 2)]
    other = elsewhere(scratch, tmp_path / "other")
    with monkeypatch.context() as patch:
        patch.setattr(S3, "read", None)
        assert other.build().having("built") == set()
    other.write({"data/2 ä+/998.CSV": "n\n0\n"}).build()
    assert scratch.rows("SELECT count(*), sum(n) FROM s") == [(1010, 1010 * 1011 // 2 - 998)]


def test_an_embedded_store_takes_files_by_their_address(tmp_path, new_site, monkeypatch):
    site, laptop = new_site(), Scratch(tmp_path / "laptop")
    monkeypatch.setattr(bucket, "_BYTES_AT_EACH_END", 1 << 21)
    site.deliver("a/1.csv", "id,text\n" + "".join(f"{n},{'x' * 50}\n" for n in range(100_000)))
    laptop.write({"forge.yaml": f"name: t\n{site.s3}", "transforms/t.sql": "SELECT sum(id) FROM s WHERE text <> ''"})
    laptop.forge("source", "add", "s", f"s3://lake/{site.name}/in/a")
    assert [each.message for each in laptop.project.check()] == ["t has no test."]
    laptop.build()
    assert laptop.value("FROM t") == sum(range(100_000))
    assert "NoSuchBucket" in fails(laptop.edit("forge.yaml", "s3://lake", "s3://lacke"))


@pytest.mark.parametrize("rest", [False, True])
def test_a_move_takes_the_whole_history(tmp_path, new_site, monkeypatch, rest):
    shop, site = Scratch(tmp_path / "shop").write({**SHOP, **MANY}).release(), new_site(rest)
    first = shop.project.releases()[0]
    shop.write(MORE).edit("transforms/parameters.yaml", "rate: 1", "rate: 2").release()
    shop.project.undo(shop.project.withdraw("orders", 1, reason="By mistake"))
    shop.build()
    shop.switch("more", new=True).write({"transforms/t.sql": "SELECT 7"}).build()
    shop.commit()
    shop.switch("main")
    queries = ["FROM forge.runs", "FROM forge.deliveries", "FROM forge.decisions", "FROM history.orders", "FROM sales"]
    run = shop.value("SELECT arg_min(run, started_at) FROM forge.runs")

    def everything(project):
        rows = [project.rows(f"{query} ORDER BY ALL") for query in queries]
        return rows, project.value(TOTAL, known_at=run), project.project.releases(), project.project.branches()

    before = everything(shop)
    shop.write({"forge.yaml": (shop.root / "forge.yaml").read_text() + site.settings})
    assert "Run forge store move" in shop.forge("build", status=2).stderr
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr("forge_dagster.store.move.copy_ledger", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        shop.project.move_store()
    assert "Moved the ledger" in shop.forge("store", "move").stdout
    assert "holds a store already" in shop.forge("store", "move", status=1).stderr
    moved = elsewhere(OnServers(shop.root, site), tmp_path / "moved")
    assert "has moved to postgresql://" in shop.edit("forge.yaml", site.settings, "").forge("build", status=2).stderr
    shutil.rmtree(shop.root)
    assert everything(moved) == before
    assert (Scratch(moved.root, "more").value("FROM t"), moved.project.verify().ok) == (7, True)
    assert len(moved.project.catalog().load_table("datasets.sales").scan().to_arrow()) == 53
    moved.write({name: text for name, text in {**SHOP, **MANY, **MORE}.items() if name.startswith("data/")})
    assert moved.build().having("built") == set()
    assert moved.write({"data/orders/3.csv": ORDERS + "5,1,1.00,paid\n"}).build()["sales"].mode == "incremental"
    assert moved.value(TOTAL) == 22
    assert moved.project.rollback().commit == first.commit


@pytest.mark.parametrize("scratch", ["sql", "rest"], indirect=True)
def test_another_iceberg_reader_follows_deletes_and_schema_changes(shop, seaweed):
    shop.write(MANY).build()
    shop.write({"data/orders/2.csv": "id,customer,amount,status,note\n1,1,5.00,paid,late\n11,2,1.00,open,\n"}).build()
    shop.edit(
        "transforms/sales.sql", "id, customer, amount", "id::TEXT AS id, amount, customer, [note] AS notes"
    ).build()
    shop.write({"data/orders/3.csv": "id,customer,amount,status,note\n12,1,7.00,paid,again\n"}).build()
    tables = {
        name: shop.project.catalog().load_table(name) for name in ("raw.orders", "datasets.orders", "datasets.sales")
    }
    assert int(tables["datasets.sales"].current_snapshot().summary["total-position-deletes"]) > 0
    reader = BIN.parent / "reader/bin/python", REPOSITORY / "tests/support/iceberg_reader.py", seaweed.endpoint
    for name, table in tables.items():
        theirs = json.loads(shop.shell(*reader, table.metadata_location).stdout)
        ours = shop.rows(f"SELECT COLUMNS(*)::TEXT FROM {name.removeprefix('datasets.')} ORDER BY ALL")
        assert list(map(tuple, theirs)) == ours


def test_secrets_show_nowhere(shop, monkeypatch):
    site = shop.site
    said = [shop.forge("build", "--json")]
    for name in ("PGPASSWORD", "AWS_SECRET_ACCESS_KEY"):
        said.append(shop.forge("build", "--json", status=1, env={name: f"{site.environment[name]}x"}))
    assert "password authentication failed" in said[1].stderr + said[1].stdout
    assert "SignatureDoesNotMatch" in said[2].stderr + said[2].stdout
    assert "AWS_ACCESS_KEY_ID is not set" in shop.forge("build", status=2, env={"AWS_ACCESS_KEY_ID": ""}).stderr
    tables = site.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'forge'")
    kept = [site.sql(f"SELECT * FROM forge.{name}") for (name,) in tables]
    kept += [site.seaweed.client.get_object(Bucket="lake", Key=key)["Body"].read() for key in site.files()]
    kept += [path.read_bytes() for path in shop.root.rglob("*") if path.is_file()]
    everything = str([said, kept, shop.project.catalog().properties])
    assert [each for each in (site.postgres.secret, site.seaweed.secret) if each in everything] == []


def test_a_catalog_gets_its_token_and_no_message_does(shop):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(400)
            self.end_headers()
            error = {"message": f"bad {self.headers['Authorization']}", "type": "BadRequest", "code": 400}
            self.wfile.write(json.dumps({"error": error}).encode())

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        shop.edit(
            "forge.yaml",
            "warehouse'}",
            f"warehouse', catalog: {{url: 'http://127.0.0.1:{server.server_port}', token_env: T}}}}",
        )
        assert "needs the environment variable T" in shop.forge("build", status=2, env={"T": ""}).stderr
        assert "bad Bearer ***" in shop.forge("build", status=1, env={"T": "hush"}).stderr
        server.shutdown()


def test_a_store_or_table_of_another_project_is_left_alone(shop, new_site, tmp_path):
    shop.build()
    site, mine = new_site(rest=True), shop.site
    other = OnServers(tmp_path / "other", site).write(SHOP)
    assert "belongs to the warehouse" in fails(other.edit("forge.yaml", f"/{site.name}'", f"/{mine.name}'"))
    assert "but its ledger" in fails(other.write(SHOP).edit("forge.yaml", site.warehouse, mine.warehouse))
    other.write(SHOP).build()
    assert "is not this project's" in fails(shop.edit("forge.yaml", "warehouse'}", f"warehouse'{site.catalog}}}"))
    assert other.project.verify().ok


def test_a_folder_can_be_the_shared_warehouse(shop, tmp_path):
    shop.edit("forge.yaml", shop.site.warehouse, str(tmp_path / "disk")).build()
    other = elsewhere(shop, tmp_path / "other")
    other.write(MORE).build()
    assert (shop.value(TOTAL), shop.project.verify().ok, shop.site.files()) == (10, True, [])


def test_a_shared_ledger_migrates_all_or_nothing(shop, monkeypatch):
    shop.build()

    def widen(connection):
        connection.execute(sa.text("ALTER TABLE runs ADD COLUMN more text"))

    steps = migrations.STEPS
    monkeypatch.setattr(migrations, "STEPS", [*steps, widen, widen])
    assert "already exists" in fails(shop)
    monkeypatch.setattr(migrations, "STEPS", [*steps, widen])
    assert shop.value(TOTAL) == 24
    assert "Upgrade FORGE" in shop.forge("status", status=2).stderr
