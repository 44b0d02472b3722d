"""What other catalogs and readers expect. A stand-in in front of SeaweedFS's REST catalog plays their habits."""

import json
from urllib.parse import parse_qs

import pytest
from projects import BIN, MANY, MORE, ORDERS, REPOSITORY, SHOP, TOTAL, Scratch
from pyiceberg.table import StaticTable
from servers import REGION
from sites import OnServers
from stand_in import Reply, StandIn

from forge_dagster import ForgeError
from forge_dagster.store.iceberg import catalogs, mirror
from forge_dagster.store.store import Store

pytestmark = pytest.mark.shared

READER = BIN.parent / "reader/bin/python", REPOSITORY / "tests/support/iceberg_reader.py"


def refusal(status, message):
    return Reply({"error": {"message": message, "type": "Refused", "code": status}}, status)


@pytest.fixture
def behind(new_site, tmp_path, monkeypatch):
    """Makes a small project whose catalog is reached through a stand-in."""
    monkeypatch.setenv("CLIENT", "forge:hush:hush")

    def make(server, settings=""):
        site = new_site(rest=True)
        project = OnServers(tmp_path / "project", site)
        project.write({"forge.yaml": "name: t", "transforms/a.sql": "SELECT 1 AS n", "transforms/b.sql": "SELECT 2"})
        return project.edit("forge.yaml", f"url: '{site.seaweed.rest}'", f"url: '{server.url}'{settings}")

    return make


def rows(project, name):
    return project.project.catalog().load_table(f"datasets.{name}").scan().to_arrow().to_pylist()


def test_no_storage_credentials_are_asked_for_and_no_token_is_made_up(behind, seaweed):
    with StandIn(lambda request: request.forward(seaweed.rest)) as server:
        behind(server).build()
    sent = {name.lower() for request in server.requests for name in request.headers}
    assert sent & {"x-iceberg-access-delegation", "authorization", "user-agent"} == {"user-agent"}


@pytest.mark.parametrize("where", ["overrides", "table config", "table properties"])
def test_a_server_cannot_replace_the_access_to_files(behind, seaweed, where):
    theirs = {"py-io-impl": "no.such.FileIO", "forge.s3.endpoint": "none", "auth": "theirs"}

    def answer(request):
        reply = request.forward(seaweed.rest)
        body = json.loads(reply.body or "{}")
        if where == "overrides" and "/config" in request.path:
            body["overrides"] = theirs
        elif where == "table config" and "metadata" in body:
            body["config"] = theirs
        elif where == "table properties" and "metadata" in body:
            body["metadata"]["properties"] |= theirs
        return Reply(body, reply.status) if body else reply

    with StandIn(answer) as server:
        project = behind(server)
        project.build()
        assert rows(project, "a") == [{"n": 1}]


@pytest.mark.filterwarnings("error::DeprecationWarning:pyiceberg")
@pytest.mark.parametrize("own_server", [False, True])
def test_an_oauth_client_gets_tokens_and_renews_them(behind, seaweed, own_server):
    asked, expired = [], set()

    def login(request):
        asked.append(request)
        return Reply({"access_token": f"token{len(asked)}", "token_type": "bearer"})

    def catalog(request):
        if request.path == "/v1/oauth/tokens" and not own_server:
            return login(request)
        if request.headers["Authorization"] not in {f"Bearer token{len(asked)}"} - expired:
            return refusal(401, "Log in")
        if request.method == "POST" and not expired:
            expired.add(request.headers["Authorization"])
        return request.forward(seaweed.rest)

    with StandIn(catalog) as server, StandIn(login) as other:
        token_url = f", token_url: '{other.url}/token/'" if own_server else ""
        behind(server, f", credential_env: CLIENT, scope: all{token_url}").build()
    assert {(each.path, each.headers["Authorization"]) for each in asked} == {
        ("/token/" if own_server else "/v1/oauth/tokens", None)
    }
    form = parse_qs(asked[-1].body.decode())
    assert (len(asked), form["client_secret"], form["scope"]) == (3, ["hush:hush"], ["all"])


def test_a_token_server_that_does_not_answer_or_refuses_is_an_error(behind, monkeypatch):
    monkeypatch.setattr(catalogs, "TIMEOUT", 0.2)
    with StandIn(lambda _: None) as server:
        project = behind(server, ", credential_env: CLIENT")
        with pytest.raises(ForgeError, match="Read timed out"):
            project.build()
        server.answer = lambda _: Reply({"error": "invalid_client", "error_description": "not hush:hush"}, 401)
        with pytest.raises(ForgeError, match=r"invalid_client: not \*\*\*\."):
            project.build()
    with pytest.raises(ForgeError, match="token_url needs an OAuth client"):
        project.edit("forge.yaml", "credential_env: CLIENT", f"token_url: '{server.url}'").build()


@pytest.mark.parametrize("status", [403, 500, 501])
def test_a_table_that_the_catalog_refuses_holds_up_no_other(behind, seaweed, status):
    def answer(request):
        return refusal(status, "Not a") if request.path.endswith("/tables/a") else request.forward(seaweed.rest)

    with StandIn(answer) as server:
        project = behind(server)
        built = project.build(ok=False)
        assert "Not a. The catalog itself answers" in built["a"].error
        assert (built["b"].status, len(rows(project, "b"))) == ("built", 1)


def test_a_garbled_reply_is_an_error_and_leaves_the_table_alone(behind, seaweed):
    garbled = []

    def answer(request):
        if garbled and request.method == "GET" and request.path.endswith("/tables/a"):
            return garbled.pop()
        return request.forward(seaweed.rest)

    with StandIn(answer) as server:
        project = behind(server)
        project.build()
        garbled.append(Reply(b"<html>maintenance</html>"))
        built = project.edit("transforms/a.sql", "1", "2").build(ok=False)
        assert "reply does not describe a table" in built["a"].error
        assert len(project.project.catalog().load_table("datasets.a").snapshots()) == 2
    assert "DELETE" not in {request.method for request in server.requests}


def test_a_name_with_uri_characters_gets_a_location_without_them(behind, seaweed):
    with StandIn(lambda request: request.forward(seaweed.rest)) as server:
        project = behind(server).write({"transforms/q#1?.sql": "SELECT 3 AS n"})
        project.build()
        assert rows(project, "q_x231_x3f") == [{"n": 3}]


def files_of(table):
    return {file.file_path for task in table.scan().plan_files() for file in (task.file, *task.delete_files)}


def read_by_others(project, table):
    """The number of rows that pyiceberg with its own FileIO finds, and DuckDB's extension."""
    seaweed = project.site.seaweed
    access = {"s3.endpoint": seaweed.endpoint, "s3.region": REGION}
    access |= {"s3.access-key-id": "forge", "s3.secret-access-key": seaweed.secret}
    found = project.shell(*READER, seaweed.endpoint, table.metadata_location)
    return len(StaticTable.from_metadata(table.metadata_location, access).scan().to_arrow()), len(
        json.loads(found.stdout)
    )


@pytest.mark.parametrize("scratch", ["sql", "rest"], indirect=True)
def test_every_file_of_a_table_lies_within_its_location(shop):
    shop.write(MANY).build("sales")
    shop.write(MORE).build("sales")
    shop.project.maintain()
    shop.write({"data/orders/3.csv": ORDERS + "10,1,5.00,paid\n"}).build("sales")
    for name, count in {"raw.orders": 56, "datasets.orders": 54, "datasets.sales": 53}.items():
        table = shop.project.catalog().load_table(name)
        assert {file.rpartition("/data/")[0] for file in files_of(table)} == {table.location()}
        assert (table.properties["gc.enabled"], read_by_others(shop, table)) == ("false", (count, count))


@pytest.mark.parametrize("scratch", ["sql", "rest"], indirect=True)
def test_copies_go_once_no_snapshot_needs_them(scratch, monkeypatch):
    monkeypatch.setattr(mirror, "KEPT_SNAPSHOTS", 2)
    scratch.source("path: data/s.csv", {"data/s.csv": "n\n1\n"}).build()
    first = scratch.project.catalog().load_table("datasets.s")
    [copy], manifests = files_of(first), first.current_snapshot().manifest_list
    for number in (2, 3):
        scratch.project.maintain()
        assert first.io.new_input(copy).exists()
        scratch.write({"data/s.csv": f"n\n{number}\n"}).build()
    scratch.project.maintain()
    assert (first.io.new_input(copy).exists(), first.io.new_input(manifests).exists()) == (False, False)
    assert (rows(scratch, "s"), scratch.project.verify().ok) == ([{"n": "3"}], True)
    last = files_of(scratch.project.catalog().load_table("datasets.s"))
    scratch.write({"forge.yaml": "name: t"}).build()
    assert not any(first.io.new_input(file).exists() for file in last if file.endswith("-copy.parquet"))


def test_a_bucket_folder_with_a_hash_is_refused_or_if_in_use_warned_of(shop, monkeypatch):
    shop.edit("forge.yaml", "/warehouse'", "/a#b'")
    with pytest.raises(ForgeError, match=r"forge\.yaml: Other Iceberg readers could not read.*without #"):
        shop.build()
    with monkeypatch.context() as patch:
        patch.setattr(Store, "require_readable_warehouse", lambda _: None)
        shop.build("people")
    assert "Run forge backup" in shop.build().report.warnings[0]
    assert shop.value(TOTAL) == 24


def test_other_readers_take_a_bucket_folder_with_a_space(shop):
    shop.edit("forge.yaml", "/warehouse'", "/a b%20c'").write(MANY).build("orders")
    shop.write(MORE).build("orders")
    assert read_by_others(shop, shop.project.catalog().load_table("datasets.orders")) == (54, 54)


def test_duckdb_reads_a_project_whose_path_has_uri_characters(tmp_path):
    shop = Scratch(tmp_path / "C# 100%25?").write({**SHOP, **MANY})
    shop.build("orders")
    shop.write(MORE).build("orders")
    metadata = shop.project.catalog().load_table("datasets.orders").metadata_location
    assert len(json.loads(shop.shell(*READER, metadata).stdout)) == 54
