import dagster as dg
import pytest
from erp import TWO_ORDERS, change, declare
from ticks import QUIET, Ticks

from forge_dagster import load_definitions

SOURCE = dg.AssetKey("s")


@pytest.fixture
def erp(scratch):
    change(declare(scratch, settings="key: id, every: 2h"), TWO_ORDERS)
    return scratch.write({"transforms/total.sql": "SELECT sum(cents) AS cents FROM s"})


@pytest.fixture
def instance():
    """A schedule can only look into an instance that has a folder."""
    with dg.instance_for_test({"telemetry": {"enabled": False}}) as instance:
        yield instance


def tick(defs, instance):
    context = dg.build_schedule_context(instance, repository_def=defs.get_repository_def())
    return defs.resolve_schedule_def("fetch_s").evaluate_tick(context)


def run_schedule(defs, instance):
    [request] = tick(defs, instance).run_requests
    job = defs.resolve_job_def(defs.resolve_schedule_def("fetch_s").job_name)
    return job.execute_in_process(instance=instance, raise_on_error=False, run_config=QUIET, tags=request.tags)


def materialized(result):
    return {event.asset_key for event in result.get_asset_materialization_events()}


def test_the_schedule_fetches_and_the_sensor_builds_the_rest_without_the_database(erp, instance):
    defs = load_definitions(erp.root)
    assert defs.resolve_schedule_def("fetch_s").cron_schedule == "0 */2 * * *"
    assert SOURCE in materialized(run_schedule(defs, instance))
    change(erp, "INSERT INTO orders VALUES (3, 400, 6)").project.fetch()
    erp.remove("erp.db")
    _, result = Ticks(defs, instance).follow()
    assert result.success
    assert erp.value("FROM total") == 700


def test_a_failed_fetch_is_red_until_one_succeeds(erp, instance):
    erp.project.build(fetch=True)
    defs = load_definitions(erp.root)
    Ticks(defs, instance)()
    change(erp, "ALTER TABLE orders RENAME TO gone")
    result = run_schedule(defs, instance)
    assert 'no table "orders"' in result.get_step_failure_events()[0].event_specific_data.error.message
    assert not materialized(result)
    change(erp, "ALTER TABLE gone RENAME TO orders")
    assert materialized(run_schedule(defs, instance)) == {SOURCE}


def test_a_partitioned_source_is_fetched_without_naming_a_partition(erp, instance):
    change(erp, "ALTER TABLE orders ADD day DATE DEFAULT '2025-05-03'")
    declare(erp, settings="key: id, every: 2h, columns: {day: date}")
    erp.write({"transforms/s.yaml": "partition_by: {column: day, every: year, start: 2025-01-01}"})
    assert run_schedule(load_definitions(erp.root), instance).success
    assert erp.value("SELECT count(*) FROM s") == 2


def test_fetches_do_not_pile_up(erp, instance):
    instance.add_run(
        dg.DagsterRun("any", status=dg.DagsterRunStatus.STARTED, tags={"dagster/schedule_name": "fetch_s"})
    )
    assert not tick(load_definitions(erp.root), instance).run_requests
