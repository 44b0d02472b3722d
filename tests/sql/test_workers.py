import pyarrow.compute as pc
import pytest

from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.sql.shared_clock import SharedClock
from forge_dagster.store.warehouse.base import Warehouse


def test_a_worker_has_the_settings_and_the_limits_of_its_engine(tmp_path):
    settings = "SELECT name, value FROM duckdb_settings() WHERE name NOT IN ('search_path', 'schema') ORDER BY name"
    with Engine(Warehouse(tmp_path / "warehouse"), {"memory_limit": "1GiB", "threads": 3}) as engine:
        expected = engine.rows(settings)
        assert engine.resources() == (3, 2**30)
        (tmp_path / "outside.csv").write_text("n\n1\n")
        with engine.worker() as worker:
            assert worker.rows(settings) == expected
            with pytest.raises(SqlError, match="Cannot access"):
                worker.rows(f"FROM '{tmp_path}/outside.csv'")


def test_workers_have_their_own_names_but_share_tables_and_functions_that_outlast_them(engine):
    def doubled(numbers):
        return pc.add(numbers, numbers)

    with engine.worker() as one, engine.worker() as other:
        one.bind("raw.t", "SELECT 1::BIGINT AS n")
        other.bind("raw.t", "SELECT 2::BIGINT AS n")
        [function] = {each.register_function(doubled, ["BIGINT"], "BIGINT") for each in (one, other)}
        shared = one.materialize_shared(f"SELECT {function}(n) AS n FROM raw.t")
        assert other.rows(f"FROM raw.t, {shared}") == [(2, 2)]
    assert engine.value(f"SELECT {function}(n) FROM {shared}") == 4
    assert engine.rows("SELECT database_name FROM duckdb_databases() WHERE database_name LIKE '%worker%'") == []


def test_the_clock_shares_each_second_between_the_steps_that_run_in_it():
    real = [100.0]
    clock = SharedClock(lambda: real[0])
    start = clock.now()
    real[0] += 1
    with clock.running_step():
        real[0] += 2
        with clock.running_step():
            real[0] += 8
    real[0] += 16
    assert clock.now() - start == 1 + 2 + 4 + 16
