"""The ledger behind PgBouncer, and on a server that ends idle connections."""

import threading
import time
from contextlib import ExitStack

import pytest
from projects import MANY, MORE, SHOP, TOTAL, Scratch, until
from servers import PgBouncer

from forge_dagster import ForgeError
from forge_dagster.store.ledger import migrations
from forge_dagster.store.ledger.ledger import Ledger
from forge_dagster.store.ledger.postgres import PostgresDatabase, get_sqlalchemy_engine

pytestmark = pytest.mark.shared

#: In transaction mode, each transaction gets another server connection, from which all state has been removed.
TRANSACTION = {"pool_mode": "transaction", "server_round_robin": 1, "server_reset_query_always": 1}
POOLERS = {
    "session": {},
    "ignoring options": {"ignore_startup_parameters": "options"},
    "transaction": TRANSACTION,
    "transaction without reset": {"pool_mode": "transaction"},
}


class Database:
    """An empty one, and a project whose ledger is there."""

    def __init__(self, postgres, server, folder):
        self.postgres, self.name = postgres, f"p{time.time_ns()}"
        postgres.run(f"CREATE DATABASE {self.name}")
        # The role is called forge too, so the default path would find FORGE's schema without being told.
        postgres.run(f"ALTER DATABASE {self.name} SET search_path = public")
        self.url = server.url(self.name)
        self.settings = f"store: {{ledger: '{self.url}', warehouse: '{folder / 'warehouse'}'}}\nname: shop"
        self.shop = Scratch(folder / "shop").write({**SHOP, **MANY}).edit("forge.yaml", "name: shop", self.settings)

    def sql(self, statement):
        return self.postgres.run(statement, self.name)


@pytest.fixture
def database(request, postgres, tmp_path, monkeypatch):
    """Behind a PgBouncer with the given settings, or with none reached directly."""
    monkeypatch.setenv("PGPASSWORD", postgres.secret)
    settings = getattr(request, "param", None)
    with ExitStack() as stack:
        server = postgres if settings is None else stack.enter_context(PgBouncer(postgres, **settings))
        made = Database(postgres, server, tmp_path)
        yield made
        get_sqlalchemy_engine(made.url).dispose()


@pytest.mark.parametrize("database", POOLERS.values(), ids=POOLERS, indirect=True)
def test_a_project_is_built_through_a_pooler(database, tmp_path):
    shop = database.shop
    shop.build()
    shop.write(MORE).build()
    shop.project.maintain()
    shop.project.backup(tmp_path / "backup")
    assert (shop.value(TOTAL), len(shop.project.catalog().load_table("datasets.towns").scan().to_arrow())) == (10, 2)
    assert database.sql("SELECT DISTINCT schemaname FROM pg_tables WHERE schemaname IN ('forge', 'public')") == [
        ("forge",)
    ]
    assert database.sql("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == [(0,)]


@pytest.mark.parametrize("database", [None, {}, TRANSACTION], ids=["direct", "session", "transaction"], indirect=True)
def test_a_lock_has_one_holder_and_keeps_no_snapshot(database):
    first, second = (PostgresDatabase(database.url, "") for _ in range(2))
    assert (first.try_lock("a"), first.try_lock("a"), first.try_lock("b")) == (True, True, True)
    held = "SELECT backend_xmin FROM pg_stat_activity JOIN pg_locks USING (pid) WHERE locktype = 'advisory'"
    assert database.sql(held) == [(None,), (None,)]
    first.unlock("a")
    first.unlock("b")
    assert (second.try_lock("a"), second.is_locked("a"), second.is_locked("b")) == (False, True, False)
    first.unlock("a")
    assert second.try_lock("a")
    second.unlock("a")


@pytest.mark.parametrize("database", [TRANSACTION], indirect=True)
def test_a_builder_that_loses_its_lock_during_a_commit_publishes_nothing(database, monkeypatch):
    shop, append = database.shop, Ledger._append
    shop.build()

    def losing(self, *arguments):
        append(self, *arguments)
        database.sql("SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE locktype = 'advisory'")

    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "_append", losing)
        with pytest.raises(ForgeError, match="the connection that held its lock was lost"):
            shop.write(MORE).build()
    assert shop.value("SELECT count(*) FROM raw.orders") == 53
    shop.build()
    assert shop.value(TOTAL) == 10


def test_the_next_holder_waits_for_a_commit_that_is_under_way(database, monkeypatch):
    first, second = (PostgresDatabase(database.url, "") for _ in range(2))
    database.sql("CREATE TABLE public.t (n int)")
    require_alive, seen = first._require_alive, []

    def take_over():
        second.try_lock("a")
        seen.extend(database.sql("SELECT n FROM public.t"))
        second.unlock("a")

    def lost_after_the_check(lock):
        require_alive(lock)
        database.sql(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE locktype = 'advisory' AND mode LIKE 'Excl%'"
        )
        successor.start()
        while successor.is_alive() and not database.sql("SELECT 1 FROM pg_locks WHERE NOT granted"):
            time.sleep(0.01)

    successor = threading.Thread(target=take_over)
    monkeypatch.setattr(first, "_require_alive", lost_after_the_check)
    first.try_lock("a")
    with first._connected() as connection:
        connection.exec_driver_sql("INSERT INTO public.t VALUES (1)")
    first.unlock("a")
    successor.join()
    assert seen == [(1,)]


@pytest.mark.parametrize("database", [None, {}], ids=["direct", "pooled"], indirect=True)
def test_a_long_step_outlasts_the_servers_timeouts(database):
    for timeout in ("idle_session_timeout", "idle_in_transaction_session_timeout", "transaction_timeout"):
        database.sql(f"ALTER DATABASE {database.name} SET {timeout} = '2s'")
    code = "import time\nfrom forge_dagster import transform\n@transform(reads=['people'])\ndef slow(people):\n"
    database.shop.write({"transforms/slow.py": f"{code}    time.sleep(3)\n    return people\n"}).build("slow")
    assert len(database.shop.project.catalog().load_table("datasets.slow").scan().to_arrow()) == 2


def test_tables_in_the_wrong_schema_are_moved_by_the_statements_in_the_error(database):
    database.shop.build()
    for (name,) in database.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'forge'"):
        database.sql(f"ALTER TABLE forge.{name} SET SCHEMA public")
    with pytest.raises(ForgeError, match="has its tables in the schema public") as raised:
        database.shop.build()
    database.sql(str(raised.value).partition("run this SQL there: ")[2])
    assert database.shop.build().having("built") == set()
    assert len(database.shop.project.catalog().load_table("datasets.towns").scan().to_arrow()) == 2


@pytest.mark.parametrize("database", [{"pool_mode": "statement"}], indirect=True)
def test_statement_pooling_is_refused(database):
    with pytest.raises(ForgeError, match="not allowed in statement pooling mode"):
        database.shop.build()


@pytest.mark.parametrize("database", [{"query_timeout": 2}], indirect=True)
def test_a_lock_that_the_poolers_query_timeout_ends_names_that_setting(database):
    holder = PostgresDatabase(database.url, "")
    holder.try_lock("a")
    until(lambda: not database.sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'"))
    with pytest.raises(ForgeError, match=r"lock was lost.*query_timeout"):
        holder.exists()
    holder.unlock("a")


def test_only_the_owner_of_the_tables_can_upgrade_them(database, monkeypatch):
    shop, role = database.shop, f"writer_{database.name}"
    shop.build()
    database.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{database.postgres.secret}'")
    database.sql(f"GRANT USAGE ON SCHEMA forge TO {role}; GRANT ALL ON ALL TABLES IN SCHEMA forge TO {role}")
    step = "ALTER TABLE entries ADD COLUMN later TEXT"
    monkeypatch.setattr(migrations, "STEPS", [*migrations.STEPS, lambda connection: connection.exec_driver_sql(step)])
    with pytest.raises(ForgeError, match="The owner must run this version of FORGE once"):
        shop.edit("forge.yaml", "//forge@", f"//{role}@").status()
    shop.edit("forge.yaml", f"//{role}@", "//forge@").status()
    assert shop.edit("forge.yaml", "//forge@", f"//{role}@").value(TOTAL) == 24
