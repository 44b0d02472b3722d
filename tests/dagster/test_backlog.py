"""The sensor reports a large build in bounded ticks. The limits are lowered here, to keep the tests quick."""

from collections import Counter
from datetime import date, timedelta

import dagster as dg
import pytest
from ticks import Ticks, run

from forge_dagster import load_definitions
from forge_dagster.dagster import backlog

DAYS = [str(date(2024, 1, 1) + timedelta(days=number)) for number in range(12)]
DAILY = dg.AssetKey("daily")


def twelve_days(scratch):
    """Built outside Dagster: one delivery, twelve partitions of `daily`, and three checks on it."""
    files = {
        "1.csv": "day,n\n" + "".join(f"{day},1\n" for day in DAYS),
        "transforms/daily.sql": "FROM s",
        "transforms/daily.yaml": "partition_by: {column: day, every: day, start: 2024-01-01}\n"
        "expect: [not_null: n, not_null: day, range: {column: n, min: 0}]",
    }
    scratch.source("path: '*.csv', columns: {day: date, n: integer}", files).build()


@pytest.fixture
def days(built, monkeypatch, set_today):
    set_today(DAYS[-1])
    monkeypatch.setattr(backlog, "MAX_EVENTS", 5)
    return built(twelve_days)


def drain(tick):
    """The events of each tick, until one has none."""
    batches = []
    while events := tick().asset_events:
        batches.append(events)
        assert len(batches) < 50
    return batches


def names(batches):
    return Counter(
        (event.asset_key.to_user_string(), getattr(event, "check_name", None) or event.partition)
        for events in batches
        for event in events
    )


EVERYTHING = Counter(
    [("raw/s", None), ("s", None)] + [("daily", name) for name in (*DAYS, "not_null_n", "not_null_day", "range_n")]
)


def recorded(instance):
    """The materializations of `daily`, oldest first."""
    records = instance.fetch_materializations(DAILY, limit=100, ascending=True).records
    return [record.asset_materialization for record in records]


def row_counts(instance):
    return {
        each.partition: each.metadata["dagster/partition_row_count"].value
        for each in recorded(instance)
        if each.partition
    }


@pytest.mark.parametrize(
    ("limit", "value", "sizes"),
    [("MAX_EVENTS", 5, [5, 5, 5, 2]), ("MAX_BYTES", 1, [1] * 17), ("MAX_SECONDS", 0, [1, 1, 5, 5, 5])],
)
def test_each_tick_is_bounded_and_every_event_comes_once(days, instance, monkeypatch, limit, value, sizes):
    monkeypatch.setattr(backlog, limit, value)
    tick = Ticks(load_definitions(days.root), instance)
    batches = drain(tick)
    assert ([len(events) for events in batches], names(batches)) == (sizes, EVERYTHING)
    *small, last = recorded(instance)
    assert max(len(dg.serialize_value(event)) for event in small) < 1500
    assert ("dagster/column_schema" in last.metadata, last.partition) == (True, DAYS[-1])
    assert tick().skip_message == "Everything is current."


def test_a_build_starts_during_a_backlog_and_nothing_is_lost(days, instance):
    tick = Ticks(load_definitions(days.root), instance)
    assert "still being reported" in tick().skip_message
    days.write({"2.csv": f"day,n\n{DAYS[0]},1\n"})
    key = tick().run_requests[0].run_key
    request, result = tick.follow()
    assert (request.run_key, result.success) == (key, True)
    assert drain(tick) == []
    assert [each.partition for each in recorded(instance)] == [*DAYS, DAYS[0], None]
    assert row_counts(instance) == dict.fromkeys(DAYS, 1) | {DAYS[0]: 2}


@pytest.mark.parametrize("in_a_run", [False, True])
def test_a_new_state_comes_after_the_rest_of_the_one_before(days, instance, in_a_run):
    tick = Ticks(load_definitions(days.root), instance)
    tick()
    days.write({"2.csv": f"day,n\n{DAYS[0]},1\n{DAYS[-1]},1\n"})
    if in_a_run:
        assert run(tick.defs, instance).success
    else:
        days.build()
    drain(tick)
    assert [each.partition for each in recorded(instance) if each.partition] == [*DAYS, DAYS[0], DAYS[-1]]
    assert row_counts(instance) == dict.fromkeys(DAYS, 1) | {DAYS[0]: 2, DAYS[-1]: 2}


@pytest.mark.parametrize("cursor", [None, "edited by hand", "1 2 [3]"])
def test_a_lost_cursor_doubles_no_materialization(days, instance, cursor):
    tick = Ticks(load_definitions(days.root), instance)
    tick()
    tick.cursor = cursor
    drain(tick)
    assert [each.partition for each in recorded(instance)] == DAYS


def test_a_cursor_of_an_entry_and_the_first_run_is_understood(days, instance):
    ledger = days.project._workspace.store.ledger
    tick = Ticks(load_definitions(days.root), instance)
    tick.cursor = f"{ledger.head().latest['s'].id} {ledger.first_run_id()}"
    assert names(drain(tick)) == Counter(name for name in EVERYTHING if name[0] == "daily")
    assert tick.cursor == f"{ledger.last_entry_id()} {ledger.first_run_id()}"


def test_new_partitioning_during_a_backlog_is_reported_from_its_start(days, instance):
    tick = Ticks(load_definitions(days.root), instance)
    tick()
    tick.defs = load_definitions(days.edit("transforms/daily.yaml", "every: day", "every: week").root)
    assert {key for name, key in names(drain(tick)) if key.startswith("2024")} == {DAYS[0], DAYS[7]}


def test_a_run_that_only_checks_does_not_hide_the_build_before_it(days, instance):
    tick = Ticks(load_definitions(days.root), instance)
    assert run(tick.defs, instance, "forge_checks").success
    drain(tick)
    assert [each.partition for each in recorded(instance)] == DAYS


def test_deliveries_become_partitions_whatever_their_names(days, instance):
    days.write({f"{name}.csv": f"day,n\n{DAYS[0]},{n}\n" for n, name in enumerate(["2.....", "3\t", *"45678"])}).build()
    drain(Ticks(load_definitions(days.root), instance))
    keys = instance.get_dynamic_partitions("t_s_deliveries")
    shown = instance.get_latest_materialization_event(dg.AssetKey(["raw", "s"])).asset_materialization.metadata
    assert (len(keys), shown["deliveries"].value) == (8, 8)
    assert shown["newest deliveries"].records[0].data == {"number": 8, "file": "8.csv", "rows": 1}


@pytest.mark.parametrize("long_range", [500, 2])
def test_a_backfill_has_the_full_metadata_only_once(days, instance, monkeypatch, long_range):
    monkeypatch.setattr("forge_dagster.dagster.assets.LONG_RANGE", long_range)
    span = {"dagster/asset_partition_range_start": DAYS[2], "dagster/asset_partition_range_end": DAYS[8]}
    assert run(load_definitions(days.root), instance, asset_selection=[DAILY], tags=span).success
    assert ["dagster/column_schema" in each.metadata for each in recorded(instance)] == [False] * 11 + [True]
    assert row_counts(instance) == dict.fromkeys(DAYS, 1)


def test_periods_that_begin_without_a_build_are_reported_once(days, instance, set_today):
    tick = Ticks(load_definitions(days.root), instance)
    drain(tick)
    set_today("2024-01-20")
    new_days = [f"2024-01-{day}" for day in range(13, 21)]
    assert names(drain(tick)) == Counter(("daily", day) for day in new_days)
    assert row_counts(instance) == dict.fromkeys(DAYS, 1) | dict.fromkeys(new_days, 0)
    assert tick().skip_message == "Everything is current."
