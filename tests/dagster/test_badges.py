"""Dagster's own judgement of assets agrees with `forge status`."""

import re

import dagster as dg
import pytest
from dagster._core.definitions.data_version import CachingStaleStatusResolver, StaleStatus
from dagster._core.loader import LoadingContextForTest
from projects import ORDERS, REPOSITORY
from ticks import QUIET, Ticks, run

from forge_dagster import load_definitions

WATCHES = dg.AssetKey(["links", "watches"])


def example_project(scratch):
    scratch.forge("init", ".")
    scratch.build()


def unsynced(defs, instance):
    graph = defs.resolve_asset_graph()
    resolver = CachingStaleStatusResolver(instance, graph, LoadingContextForTest(instance))
    return {key.to_user_string() for key in graph.get_all_asset_keys() if resolver.get_status(key) != StaleStatus.FRESH}


def test_a_dataset_built_from_edited_code_is_synced_before_and_after_a_reload(built_shop, instance):
    old = load_definitions(built_shop.root)
    tick = Ticks(old, instance)
    tick()
    built_shop.edit("transforms/parameters.yaml", "rate: 1", "rate: 2")
    # A run loads the definitions anew.
    new = load_definitions(built_shop.root)
    assert unsynced(new, instance) == {"towns"}
    assert run(new, instance).success
    tick()
    assert (unsynced(old, instance), tick().asset_events) == (set(), [])
    tick.defs = new
    tick()
    assert (unsynced(new, instance), tick().asset_events) == (set(), [])


def test_a_rejected_dataset_stays_unsynced(built_shop, instance):
    tick = Ticks(load_definitions(built_shop.root), instance)
    tick()
    built_shop.write({"data/orders/2.csv": ORDERS + "4,1,-1.00,paid\n"})
    tick.follow()
    tick()
    assert unsynced(tick.defs, instance) == set(built_shop.status()) == {"sales"}


@pytest.mark.slow
@pytest.mark.parametrize("cleared_by", ["sensor", "materialize"])
def test_a_link_that_an_action_leaves_alone_is_synced(built, instance, cleared_by):
    example = built(example_project)
    tick = Ticks(load_definitions(example.root), instance)
    tick()
    example.project.act("correct_city", "C0007", {"city": "Bonn"})
    assert run(tick.defs, instance, asset_selection=[dg.AssetKey(["objects", "Customer"])]).success
    assert "links/watches" in unsynced(tick.defs, instance)
    if cleared_by == "sensor":
        example.build()
        tick()
        assert unsynced(tick.defs, instance) == set()
    else:
        assert run(tick.defs, instance, asset_selection=[WATCHES]).success
        assert "links/watches" not in unsynced(tick.defs, instance)


@pytest.mark.slow
def test_an_eager_asset_below_a_partitioned_dataset_runs(built, instance):
    @dg.asset(deps=["daily_revenue"], automation_condition=dg.AutomationCondition.eager())
    def report():
        pass

    forge = load_definitions(built(example_project).root)
    defs = dg.Definitions.merge(forge, dg.Definitions(assets=[report]))
    before = dg.evaluate_automation_conditions(defs, instance)
    Ticks(forge, instance)()
    assert dg.evaluate_automation_conditions(defs, instance, cursor=before.cursor).total_requested == 1


@pytest.mark.slow
def test_the_manuals_sample_asset_runs_on_the_example(built, instance):
    manual = (REPOSITORY / "docs/guides/dagster.md").read_text()
    [code] = [block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "mailing_list" in block]
    exec(code, sample := {})
    forge = load_definitions(built(example_project).root)
    result = dg.materialize([sample["mailing_list"]], resources={"forge": forge.resources["forge"]}, run_config=QUIET)
    assert len(result.output_for_node("mailing_list")) > 30
