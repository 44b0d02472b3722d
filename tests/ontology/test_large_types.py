"""The ways of building that only types with many records take, tried on a few."""

from datetime import UTC, datetime
from itertools import combinations, product

import pytest
from things import declare, deliver

from forge_dagster.core.tables import VALID_RANGE_NOTE
from forge_dagster.ontology.objects.state import range_after_change
from forge_dagster.store.records import epoch_microseconds

PARTS = """
    object: Part
    key: number
    properties: {number: {type: text}, name: {type: text, required: true}, size: {type: integer, min: 0}}
    ---
    {mapping: erp, object: Part, reads: erp, key: id, properties: {number: number, name: name, size: size}}
    ---
    {mapping: pim, object: Part, reads: pim, key: id, valid_from: since, properties: {number: number, name: name}}
    """
ERP, PIM = "id,number,name,size", "id,since,number,name"
OBJECTS = "FROM objects.Part ORDER BY ALL"


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr("forge_dagster.ontology.objects.step.MIN_BULK_CLAIMS", 0)
    monkeypatch.setattr("forge_dagster.ontology.objects.step.MIN_ROWS_TO_PROBE", 0)
    monkeypatch.setattr("forge_dagster.ontology.records.step.MIN_ROWS_TO_COUNT_FIRST", 0)


def build_parts(scratch):
    erp = f"{ERP} 1,P1,,1 2,P2,Nut,2 3,P2,Pin,3 4,P4,,4 5,P5,Rod,5"
    declare(scratch, PARTS, erp=erp, pim=f"{PIM} a,2020-01-01,P1,Bolt b,2020-01-01,P6,Cog").build()


@pytest.fixture
def parts(built):
    return built(build_parts)


def test_resolving_in_bulk_gives_the_same_tables(parts, as_if_large):
    assert parts.rows(OBJECTS) == [("P1", "Bolt", 1), ("P2", "Nut", 2), ("P5", "Rod", 5), ("P6", "Cog", None)]
    assert {dataset.status for dataset in parts.project.verify().datasets} == {"equal"}


def test_an_update_finds_all_rows_of_a_record_whether_or_not_the_change_has_them(parts, as_if_large):
    erp = f"{ERP} 1,P1,,7 2,P2,Nut,2 3,P2,Pin,3 4,P4,,4"
    pim = f"{PIM} a,2020-01-01,P1,Bolt a,2019-01-01,P1,Screw b,2020-01-01,P6,Cog"
    assert deliver(parts, erp=erp, pim=pim).build()["objects.Part"].mode == "incremental"
    assert parts.rows(OBJECTS) == [("P1", "Bolt", 7), ("P2", "Nut", 2), ("P6", "Cog", None)]
    assert {dataset.status for dataset in parts.project.verify().datasets} == {"equal"}


def test_the_range_after_a_change_is_that_of_all_rows_or_unknown():
    def around_zero(bounds):
        return [max((b for b in bounds if b <= 0), default=None), min((b for b in bounds if b > 0), default=None)]

    sets = [chosen for size in range(3) for chosen in combinations((-1, 0, 1, 2), size)]
    for kept, added, removed in product(sets, repeat=3):
        found = range_after_change(around_zero(kept + removed), around_zero(added), around_zero(removed))
        assert found == around_zero(kept + added) or (found is None and removed)


@pytest.mark.slow
def test_updates_keep_track_of_the_time_for_which_the_objects_are_right(parts):
    def years_after(rows):
        pim = f"{PIM} a,2020-01-01,P1,Bolt b,2020-01-01,P6,Cog {rows}"
        assert deliver(parts, pim=pim).build()["objects.Part"].mode == "incremental"
        notes = parts.project._workspace.head().states["objects.Part"].notes
        years = {epoch_microseconds(datetime(year, 1, 1, tzinfo=UTC)): year for year in (2020, 2021, 2900, 2901)}
        return [years.get(end, end) for end in notes[VALID_RANGE_NOTE]]

    assert years_after("c,2901-01-01,P7,Nail") == [2020, 2901]
    assert years_after("c,2901-01-01,P7,Nail d,2021-01-01,P8,Tack") == [2021, 2901]
    assert years_after("c,2900-01-01,P7,Nail d,2021-01-01,P8,Tack") == [2021, 2900]
    assert years_after("d,2021-01-01,P8,Tack") == [2021, None]
    assert years_after("") == [2020, None]
