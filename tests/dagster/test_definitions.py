from base64 import b64decode
from datetime import timedelta
from importlib import import_module
from xml.etree import ElementTree

import dagster as dg
import pytest
from dagster_duckdb import DuckDBResource
from people import declare_people
from projects import ORDERS, SHOP
from receiver import receiver
from things import HR, declare_staff, deliver
from ticks import QUIET, Ticks, run

from forge_dagster import ForgeResource, load_definitions


def materialized(result):
    return {event.asset_key.to_user_string() for event in result.get_asset_materialization_events()}


def check_results(result):
    return {check.check_name: check.passed for check in result.get_asset_check_evaluations()}


def test_assets_describe_themselves_and_report_what_they_hold(shop, instance):
    defs = load_definitions(
        shop.write(
            {f"transforms/{name}.sql": "FROM sales" for name in ("grün ä", "raw__orders", "sales_key", "context")}
        ).root
    )
    [spec] = [spec for spec in defs.resolve_all_asset_specs() if spec.key == dg.AssetKey("sales")]
    assert "WHERE status = 'paid'" in spec.metadata["sql"].value
    assert not any("`" in each.description for each in defs.resolve_all_asset_specs())
    assert [dep.asset_key for dep in spec.deps] == [dg.AssetKey("orders")]
    assert [column.name for column in spec.metadata["dagster/column_schema"].columns] == ["id", "customer", "amount"]
    assert spec.metadata["dagster/code_references"].code_references[0].file_path.endswith("transforms/sales.sql")
    result = run(defs, instance)
    assert result.success
    assert materialized(result) > {"raw/orders", "raw/people", "orders", "people", "sales", "towns"}
    event = instance.get_latest_materialization_event(spec.key).asset_materialization
    snapshot = shop.project.catalog().load_table("datasets.sales").current_snapshot()
    assert (event.metadata["dagster/row_count"].value, event.metadata["reason"].value) == (2, "first build")
    assert event.tags["dagster/data_version"] == snapshot.summary["forge.version"]
    assert event.tags["dagster/code_version"] == spec.code_version
    assert shop.build().having("built") == set()
    again = run(defs, instance)
    assert (materialized(again), check_results(again)) == (set(), {"key": True, "range_amount": True})
    assert materialized(run(defs, instance, tags={"dagster/backfill": "abc"})) == materialized(result)


def test_an_abort_is_a_red_check_beside_the_previous_version(built_shop, instance):
    defs = load_definitions(built_shop.root)
    Ticks(defs, instance)()
    built_shop.write({"data/orders/2.csv": ORDERS + "4,1,-1.00,paid\n"})
    built_shop.write({"data/people/2.csv": "id,name,town\n1,Ada,Ulm\n"})
    result = run(defs, instance)
    assert not result.success
    assert materialized(result) == {"raw/orders", "raw/people", "orders", "people", "towns"}
    [red] = [check for check in result.get_asset_check_evaluations() if not check.passed]
    assert red.severity == dg.AssetCheckSeverity.ERROR
    assert red.description.startswith("Staged data rejected")
    assert red.metadata["sample"].records[0].data["id"] == "4"
    assert not run(defs, instance, "forge_checks").success


def test_a_refused_file_fails_the_run_with_its_message(shop, instance):
    shop.write({"data/orders/2.csv": ORDERS + "x,1,1,paid\n"})
    result = run(load_definitions(shop.root), instance, asset_selection=[dg.AssetKey("orders")])
    assert 'data/orders/2.csv:2: "x"' in result.get_step_failure_events()[0].step_failure_data.error.message


@pytest.mark.parametrize("job", [None, "forge_build"])
def test_a_run_with_a_refused_file_and_an_abort_names_both(built_shop, instance, job):
    built_shop.write({"data/orders/2.csv": ORDERS + "4,1,-1.00,paid\n", "data/people/2.csv": "id,name,town\nx,A,B\n"})
    result = run(load_definitions(built_shop.root), instance, job)
    message = result.get_step_failure_events()[0].step_failure_data.error.message
    assert "people: data/people/2.csv:2" in message
    assert "sales: Staged data rejected" in message


def test_checks_run_without_building(built_shop, instance):
    result = run(load_definitions(built_shop.write({"data/orders/2.csv": ORDERS}).root), instance, "forge_checks")
    assert result.success
    assert materialized(result) == set()
    assert check_results(result) == {"key": True, "range_amount": True}
    assert "orders" in built_shop.status()


@pytest.mark.slow
def test_the_sensor_requests_just_what_is_stale_and_does_not_loop(shop, instance):
    tick = Ticks(load_definitions(shop.root), instance)
    assert tick.follow()[1].success
    assert tick().skip_message == "Everything is current."
    shop.edit("transforms/parameters.yaml", "rate: 1", "rate: 2")
    assert tick.follow()[0].asset_selection == [dg.AssetKey("towns")]
    shop.edit("transforms/sales.yaml", "min: 0", "min: 1")
    request, result = tick.follow()
    assert (request.asset_selection, check_results(result)) == ([], {"key": True, "range_amount": True})
    for content in ("4,1,-1.00,paid\n", "x,1,1.00,paid\n"):
        shop.write({"data/orders/2.csv": ORDERS + content})
        assert not tick.follow()[1].success
        assert tick().skip_message.startswith("Waiting for a change that mends")
    shop.write({"data/orders/2.csv": ORDERS + "4,1,1.00,paid\n"})
    assert tick.follow()[1].success
    assert tick().skip_message == "Everything is current."
    shop.edit("transforms/sales.sql", "status", "state")
    with pytest.raises(dg.Failure, match=r"project is invalid. transforms/sales.sql:3"):
        tick()


def test_a_command_line_build_shows_in_dagster_once(built_shop, instance):
    tick = Ticks(load_definitions(built_shop.root), instance)
    first = tick()
    assert (len(first.asset_events), first.run_requests) == (6 + 2, [])
    assert tick().asset_events == []
    assert materialized(run(tick.defs, instance)) == set()


def test_a_transform_that_dagster_has_not_loaded_is_built_all_the_same(built_shop, instance):
    tick = Ticks(load_definitions(built_shop.root), instance)
    built_shop.write({"transforms/new.sql": "FROM towns"})
    request, result = tick.follow()
    assert (request.tags["forge/whole"], result.success) == ("true", True)
    assert [event.asset_key for event in tick().asset_events] == [dg.AssetKey("new")]


def test_the_duckdb_resource_configures_compute(shop, instance):
    shop.write({"transforms/big.sql": "SELECT list(i ORDER BY i) AS all_of_them FROM range(5000000) t(i)"})
    small = DuckDBResource(database=":memory:", connection_config={"memory_limit": "32MB", "threads": 1})
    result = run(load_definitions(shop.root, duckdb=small), instance, asset_selection=[dg.AssetKey("big")])
    assert "memory" in result.get_step_failure_events()[0].step_failure_data.error.message
    assert run(load_definitions(shop.root), instance, asset_selection=[dg.AssetKey("big")]).success


@pytest.mark.filterwarnings("ignore::DeprecationWarning:dagster", "ignore:.*is currently in preview")
def test_the_component_joins_a_project_whose_assets_read_forges(built_shop, instance, monkeypatch):
    component = "type: forge_dagster.ForgeProjectComponent\nattributes: {project: ../.., duckdb: {threads: 1}}"
    built_shop.write({"host_defs/__init__.py": "", "host_defs/forge/defs.yaml": component})
    monkeypatch.syspath_prepend(built_shop.root)

    @dg.asset(deps=["towns"])
    def report(forge: ForgeResource):
        return forge.query("FROM towns").num_rows

    loaded = dg.ComponentTree(defs_module=import_module("host_defs"), project_root=built_shop.root).build_defs()
    defs = dg.Definitions.merge(loaded, dg.Definitions(assets=[report]))
    assert [run(defs, instance).output_for_node("report") for _ in range(2)] == [2, 2]


@pytest.fixture
def sales(scratch, set_today):
    """s -> daily -> monthly -> total, with a partitions definition of its own for all but the last."""
    set_today("2024-03-21")
    partitioned = "partition_by: {{column: {}, every: {}, start: 2024-01-15}}\nexpect: [not_null: n]"
    files = {
        "1.csv": "day,n\n" + "2024-01-20,1\n2024-02-20,1\n2024-03-20,1\n2023-01-01,1\n" * 9,
        "transforms/daily.sql": "SELECT day, sum(n) AS n FROM s GROUP BY day",
        "transforms/daily.yaml": partitioned.format("day", "day"),
        "transforms/monthly.sql": "SELECT date_trunc('month', day) AS month, sum(n) AS n FROM daily GROUP BY 1",
        "transforms/monthly.yaml": partitioned.format("month", "month"),
        "transforms/total.sql": "SELECT sum(n) AS n FROM monthly",
    }
    return scratch.source("path: '*.csv', columns: {day: date, n: integer}", files)


def partitions(events):
    return {(event.asset_key.path[-1], event.partition) for event in events if getattr(event, "partition", None)}


@pytest.mark.slow
def test_periods_are_partitions_and_a_late_row_marks_its_own(sales, instance):
    defs = load_definitions(sales.root)
    assert run(defs, instance).success
    assert instance.get_materialized_partitions(dg.AssetKey("monthly")) == {"2024-01-01", "2024-02-01", "2024-03-01"}
    sales.write({"2.csv": "day,n\n2024-02-20,5\n"})
    _, result = Ticks(defs, instance).follow()
    assert partitions(result.get_asset_materialization_events()) == {
        ("daily", "2024-02-20"),
        ("monthly", "2024-02-01"),
    }
    assert instance.get_dynamic_partitions("t_s_deliveries") == ["0001-1.csv", "0002-2.csv"]
    sales.write({"2.csv": "day,n\n2024-03-20,5\n"}).build()
    moved = partitions(Ticks(defs, instance)().asset_events)
    assert {key for name, key in moved if name == "monthly"} == {"2024-02-01", "2024-03-01"}
    assert run(defs, instance, "forge_checks").success


def test_a_backfill_is_one_run(sales, instance):
    sales.build("s")
    span = {"dagster/asset_partition_range_start": "2024-01-19", "dagster/asset_partition_range_end": "2024-01-21"}
    result = run(load_definitions(sales.root), instance, asset_selection=[dg.AssetKey("daily")], tags=span)
    events = [event.materialization for event in result.get_asset_materialization_events()]
    rows = {event.partition: event.metadata["dagster/partition_row_count"].value for event in events}
    assert (len(events), len(rows)) == (67, 67)
    assert {day for day, count in rows.items() if count} == {"2024-01-20", "2024-02-20", "2024-03-20"}


def test_materialising_a_source_takes_in_its_files(shop, instance):
    result = run(load_definitions(shop.root), instance, asset_selection=[dg.AssetKey("orders")])
    assert materialized(result) == {"raw/orders", "orders"}


@pytest.mark.slow
def test_types_and_links_are_assets_whose_constraints_are_checks_and_the_sensor_sees_decisions(scratch, instance):
    staff = declare_staff(scratch)
    defs = load_definitions(staff.root)
    specs = {spec.key.to_user_string(): spec for spec in defs.resolve_all_asset_specs()}
    ontology = {"objects/Employee", "objects/Team", "objects/Desk", "links/reports", "links/sits_at", "links/advises"}
    assert {name for name in specs if "/" in name and not name.startswith("raw/")} == ontology
    assert {dep.asset_key.to_user_string() for dep in specs["links/advises"].deps} == {"advice", "objects/Employee"}
    result = run(defs, instance)
    assert materialized(result) > ontology
    assert all(check.passed for check in result.get_asset_check_evaluations())

    tick = Ticks(defs, instance)
    deliver(staff, hr=f"{HR} a,1,n,t,,D1 a,1,n,t,,D3 b,2,n,t,a,D2")
    _, result = tick.follow()
    assert result.success
    assert [name for name, passed in check_results(result).items() if not passed] == ["cardinality_desk"]
    assert not tick().run_requests
    staff.project.resolve_conflict(staff.value("SELECT id FROM forge.conflicts"), choose="D3", reason="Moved")
    _, result = tick.follow()
    assert materialized(result) == {"objects/Employee", "links/reports", "links/sits_at"}
    assert check_results(result)["cardinality_desk"]
    request, result = tick.follow()
    assert (request.asset_selection, check_results(result)["references_lead"]) == ([], True)
    assert not tick().run_requests


def test_a_matched_type_shows_its_merges_reviews_and_weights(scratch, instance):
    rows = ["1,Ada,Berg,1980-01-02,", "2,Ada,Berg,1980-01-02,", "3,Otto,Kern,,", "4,,Kern,,"]
    assert run(load_definitions(declare_people(scratch, rows).root), instance).success
    shown = instance.get_latest_materialization_event(dg.AssetKey(["objects", "Person"])).asset_materialization.metadata
    assert [shown[name].value for name in ("merges", "splits", "open reviews")] == [1, 0, 1]
    chart = ElementTree.fromstring(b64decode(shown["match weights"].value.partition("base64,")[2].rstrip(")")))
    assert "born: day and month swapped" in chart.itertext()


PATIENTS = """
    {object: Patient, key: id, properties: {id: {type: integer}, name: {type: text, markings: personal}}}
    ---
    {mapping: m, object: Patient, reads: people, key: id, properties: {id: id, name: name}}
    ---
    action: rename
    object: Patient@1
    parameters: {name: text}
    when: name <> $name
    set: {name: $name}
    notify: {url_env: HOOK}
    """


def test_assets_show_lineage_and_markings(built_shop, instance):
    defs = load_definitions(built_shop.write({"ontology/p.yaml": PATIENTS}).root)
    specs = {spec.key.to_user_string(): spec for spec in defs.resolve_all_asset_specs()}
    assert {name for name, spec in specs.items() if "marking/personal" in spec.tags} == {
        "raw/people",
        "people",
        "objects/Patient",
    }
    assert [list(each.tags) for each in specs["people"].metadata["dagster/column_schema"].columns] == [
        [],
        ["marking/personal"],
        [],
    ]
    assert run(defs, instance, asset_selection=[dg.AssetKey("towns")]).success
    metadata = instance.get_latest_materialization_event(dg.AssetKey("towns")).asset_materialization.metadata
    deps = metadata["dagster/column_lineage"].value.deps_by_column
    assert deps["total"] == [dg.TableColumnDep(dg.AssetKey("sales"), "amount")]
    assert (
        metadata["lineage"].records[-1].data["decided by"]
        == "people.id (join), people.town (group), sales.customer (join)"
    )


def test_a_view_is_an_asset_without_rows_and_shows_its_descriptions_and_tags(built_shop, instance):
    documented = "{view: true, tags: [finance, 'team: one'], descriptions: {AMOUNT: In euros.}, key: id}"
    definitions = load_definitions(built_shop.write({"transforms/sales.yaml": documented}).root)
    spec = definitions.resolve_assets_def("sales").specs_by_key[dg.AssetKey("sales")]
    assert {"finance", "team__one"} <= spec.tags.keys()
    assert [column.description for column in spec.metadata["dagster/column_schema"].columns][-1] == "In euros."
    assert run(definitions, instance).success
    assert "dagster/row_count" not in instance.get_latest_materialization_event(spec.key).asset_materialization.metadata


def test_an_action_is_a_job_and_a_sensor_sends_its_message(built_shop, instance, monkeypatch):
    shop = built_shop
    monkeypatch.setattr("forge_dagster.services.outbox.AT_ONCE", (0,))
    monkeypatch.setattr("forge_dagster.services.outbox.FIRST_WAIT", timedelta())
    shop.write({"ontology/p.yaml": PATIENTS}).build()
    defs = load_definitions(shop.root)
    config = {**QUIET, "ops": {"act": {"config": {"key": 1, "parameters": {"name": "Eve"}, "reason": "Typo"}}}}
    results = [
        defs.resolve_job_def("act_rename").execute_in_process(config, instance, raise_on_error=False) for _ in range(2)
    ]
    assert [result.success for result in results] == [True, False]
    assert Ticks(defs, instance).follow()[1].success
    assert shop.value("SELECT name FROM objects.Patient WHERE id = 1") == "Eve"
    with receiver() as server:
        monkeypatch.setenv("HOOK", server.url)
        tick = defs.resolve_sensor_def("forge_outbox").evaluate_tick(dg.build_sensor_context(instance=instance))
    assert (tick.skip_message, server.posts[0][1]["reason"]) == ("Sent 1 of 1 message.", "Typo")


def released_shop(scratch):
    scratch.write(SHOP).release()


def test_a_branch_is_built_apart_and_named(built, instance):
    shop = built(released_shop)
    shop.switch("trial", new=True).edit("transforms/parameters.yaml", "rate: 1", "rate: 2")
    defs = load_definitions(shop.root)
    assert {spec.group_name for spec in defs.resolve_all_asset_specs()} == {"shop_on_trial"}
    ticks = Ticks(defs, instance)
    assert materialized(ticks.follow()[1]) == {"towns"}
    assert [each.value("SELECT sum(total) FROM towns") for each in (shop, shop.main)] == [48, 24]
    assert {spec.group_name for spec in load_definitions(shop.root, branch="main").resolve_all_asset_specs()} == {
        "shop"
    }
    shop.switch("main")
    assert "another branch" in ticks().skip_message


@pytest.mark.slow
def test_the_sensor_follows_releases_and_rollbacks_and_not_the_working_tree(built, instance):
    shop = built(released_shop)

    def shown():
        event = instance.get_latest_materialization_event(dg.AssetKey("towns")).asset_materialization
        return event.metadata["commit"].value, shop.value("SELECT sum(total) FROM towns")

    first = shop.project.releases()[0].commit
    ticks = Ticks(load_definitions(shop.write({"transforms/broken.sql": "SELEC"}).root), instance)
    assert (ticks().skip_message, shown()) == ("Everything is current.", (first, 24))
    shop.remove("transforms/broken.sql").edit("transforms/parameters.yaml", "rate: 1", "rate: 2").release()
    second = shop.project.releases()[0].commit
    shop.edit("transforms/parameters.yaml", "rate: 2", "rate: 9").write(
        {"data/orders/2.csv": ORDERS + "4,1,1.00,paid\n"}
    )
    assert ticks.follow()[1].success
    assert shown() == (second, 50)
    shop.project.rollback()
    assert ticks.follow()[1].success
    assert shown() == (first, 25)
