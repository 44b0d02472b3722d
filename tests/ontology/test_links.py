import json
from datetime import UTC, datetime

import pytest
from things import ADVICE, HR, declare, declare_staff, deliver, failing

from forge_dagster import ForgeError


@pytest.fixture(autouse=True)
def incremental_at_any_size(monkeypatch):
    monkeypatch.setattr("forge_dagster.pipeline.context.MAX_CHANGE_IN_SMALL_TABLE", 1000)


def build_staff(scratch):
    build = declare_staff(scratch).build()
    assert all(check.passed for dataset in build.values() for check in dataset.checks)
    assert not [name for name in build if name.startswith("records.")]


@pytest.fixture
def staff(built):
    return built(build_staff)


@pytest.fixture
def desks(scratch):
    """Only employees and their desks, for tests that build many times."""
    ontology = """
        {object: Employee, key: number, properties: {number: {type: integer}, desk: {type: reference, to: Desk}}}
        ---
        {object: Desk, key: code, properties: {code: {type: text}}}
        ---
        {link: sits_at, between: [Employee, Desk], cardinality: one_to_one, via: Employee.desk}
        ---
        {mapping: hr, object: Employee, reads: hr, key: id, properties: {number: no, desk: desk}}
        ---
        {mapping: plan, object: Desk, reads: plan, key: code, properties: {code: code}}
        """
    return declare(scratch, ontology, hr=HR, plan="code D1 D2 D3")


def conflict(project):
    [row] = project.rows("SELECT id, type, object, property, [c.value FOR c IN candidates] FROM forge.conflicts")
    return row


@pytest.mark.slow
def test_types_refer_to_each_other_by_records_and_follow_a_changed_key(staff):
    assert staff.rows("FROM objects.Employee ORDER BY 1") == [(1, "Ops", None, "D1"), (2, "Ops", 1, "D2")]
    assert staff.rows("FROM links.sits_at ORDER BY 1") == [(1, "D1"), (2, "D2")]
    deliver(staff, hr=f"{HR} a,7,n,t,,D1 b,8,n,t,a,D2")
    assert set(staff.status()) >= {"objects.Team", "links.advises"}
    build = staff.build()
    assert {build[name].mode for name in ("objects.Team", "objects.Employee", "links.advises")} == {"incremental"}
    assert build["objects.Team"].reason == "the records of Employee changed"
    assert staff.rows("FROM objects.Team") == [("Ops", 7)]
    assert staff.rows("FROM links.advises") == [(8, "Ops", 8, 1)]
    assert staff.project.catalog().load_table("links.reports").scan().to_arrow().to_pylist() == [
        {"from_key": 7, "to_key": 8}
    ]
    assert staff.project.verify().ok


def test_a_many_to_many_link_has_properties_and_validity_of_its_own(staff):
    first = datetime.now(UTC)
    deliver(staff, advice=f"{ADVICE} 1,b,Ops,2,2024-01-01,2024-07-01 2,a,Ops,0,, 3,a,,1,,").build("links.advises")
    assert not staff.rows("FROM links.advises")
    assert staff.rows("FROM links.advises", valid_at="2024-02-01") == [(2, "Ops", 2, 0.25)]
    assert staff.value("SELECT hours FROM links.advises", valid_at="2024-02-01", known_at=first) == 4
    stated = "SELECT object, value, known_to IS NULL FROM statements.advises WHERE property = 'hours' ORDER BY 2"
    assert staff.rows(stated) == [("2|Ops", "2", True), ("2|Ops", "4", False), ("2|Ops", "8", False)]
    assert staff.rows("SELECT type, property FROM forge.rejects ORDER BY 2") == [
        ("advises", "hours"),
        ("advises", "to_key"),
    ]


def test_a_reference_to_a_missing_object_fails_a_check_until_the_object_comes(staff):
    build = deliver(staff, hr=f"{HR} a,1,n,t,z,D9", advice=f"{ADVICE} 1,z,Ops,4,, 2,a,Dev,4,,").build()
    assert failing(build, "objects.Employee") == {"references_desk": 1, "keyed_boss": 1}
    assert failing(build, "links.advises") == {"references_to_key": 1, "keyed_from_key": 1}
    assert staff.rows("SELECT boss, desk FROM objects.Employee") == [(None, "D9")]
    build = deliver(staff, plan="code D9").build()
    assert (build["objects.Employee"].status, failing(build, "objects.Employee")) == ("current", {"keyed_boss": 1})


@pytest.mark.slow
def test_a_second_reference_never_overwrites_and_a_decision_lasts_until_a_new_candidate(desks):
    def desk(*codes, full=False):
        deliver(desks, hr=" ".join([HR, *(f"a,1,,,,{code}" for code in codes)]))
        desks.build("objects.Employee", full=full)
        return desks.value("SELECT desk FROM objects.Employee")

    assert [desk("D2"), desk("D1", "D2"), desk("D1", "D2", full=True)] == ["D2"] * 3
    assert conflict(desks)[1:] == ("Employee", "1", "desk", ["D2", "D1"])
    decision = desks.project.resolve_conflict(conflict(desks)[0], choose="D1", reason="Moved")
    assert desks.status()["objects.Employee"] == ("stale", "a new decision")
    assert (desk("D1", "D2", full=True), desks.rows("FROM forge.conflicts")) == ("D1", [])
    assert (desk("D1", "D2", "D3"), conflict(desks)[-1]) == ("D1", ["D2", "D1", "D3"])
    desks.project.undo(decision, reason="Not yet")
    assert desk("D1", "D2") == "D2"
    assert (desk("D1"), desks.rows("FROM forge.conflicts")) == ("D1", [])
    assert desks.rows("SELECT id, about->>'chosen', reason, undo_reason FROM forge.decisions") == [
        (decision, "D1", "Moved", "Not yet")
    ]


def test_one_to_one_holds_in_both_directions(desks):
    deliver(desks, hr=f"{HR} a,1,n,t,,D1 b,2,n,t,a,D2").build()
    build = deliver(desks, hr=f"{HR} a,1,n,t,,D2 b,2,n,t,a,D2").build()
    assert desks.rows("FROM links.sits_at") == [(2, "D2")]
    assert conflict(desks)[1:] == ("Desk", "D2", "links.sits_at", ["2", "1"])
    assert failing(build, "objects.Employee") == {"cardinality_desk": 1}
    desks.project.resolve_conflict(conflict(desks)[0], choose=1, reason="Swapped")
    desks.edit("ontology/t.yaml", "sits_at", "uses").build()
    assert desks.rows("SELECT number, desk FROM objects.Employee ORDER BY 1") == [(1, "D2"), (2, None)]


def test_the_commands_decide_refuse_and_undo(desks):
    deliver(desks, hr=f"{HR} a,1,,,,D1 a,1,,,,D2").build("objects.Employee")
    desks.commit()
    desks.git("config", "user.email", "steward@example.org")
    resolve = ("conflict", "resolve", conflict(desks)[0], "--reason", "Moved", "--choose")
    assert "Choose from: D1, D2" in desks.forge(*resolve, "D3", status=1).stderr
    assert json.loads(desks.forge(*resolve, "D2", "--json").stdout) == {"decision": 1}
    assert "forge undo 1" in desks.forge(*resolve, "D1", status=1).stderr
    assert desks.value("SELECT decided_by FROM forge.decisions") == "steward@example.org"
    desks.forge("undo", "1")
    for call, message in [
        (lambda: desks.project.undo(1), "undone decision 1 already"),
        (lambda: desks.project.undo(2), "no decision 2"),
        (lambda: desks.project.resolve_conflict("c1", choose="D1", reason="x"), "no open conflict"),
        (lambda: desks.project.resolve_conflict(resolve[2], choose="D1", reason=" "), "needs a reason"),
    ]:
        with pytest.raises(ForgeError, match=message):
            call()


@pytest.mark.slow
def test_show_prints_links_losers_conflicts_and_what_was_known(staff):
    deliver(staff, hr=f"{HR} a,1,n,t,,D1 b,2,n,t,,D2 b,2,n,t,,D3").build()
    report = staff.project.show("employee", 2, valid_at="2024-02-01")
    assert [(row["value"], row["record"]) for row in report.properties if row["property"] == "desk"] == [("D2", "hr:b")]
    assert [(link["link"], link["first"]) for link in report.links] == [
        ("advises", [{"key": "Ops", "properties": {"hours": "4", "days": "0.5"}}]),
        ("sits_at", [{"key": "D2", "properties": {}}]),
    ]
    assert [row["value"] for rows in (report.losers, report.conflicts, report.superseded) for row in rows] == [
        *("D3", "D2", "D3", "1")
    ]
    assert "Open conflicts" in staff.forge("show", "Employee", "2").stdout
    assert 'Did you mean "Ops"' in staff.forge("show", "Team", "ops", status=1).stderr
    assert 'Did you mean "Team"' in staff.forge("show", "Teams", "Ops", status=2).stderr


def test_a_link_can_change_its_cardinality(staff):
    staff.edit("ontology/t.yaml", "one_to_many, via: Employee.boss", "many_to_many")
    mapping = "{mapping: hr, link: reports, reads: hr, key: id, properties: {from_key: no, to_key: no}}"
    assert staff.write({"ontology/more.yaml": mapping}).build("links.reports")["links.reports"].rows == 2
    staff.remove("ontology/more.yaml").edit("ontology/t.yaml", "many_to_many}", "one_to_many, via: Employee.boss}")
    assert staff.build("links.reports")["links.reports"].rows == 1


def test_references_do_not_follow_an_aborted_delivery(staff):
    staff.edit("ontology/t.yaml", "reads: hr\n", "reads: hr\non_invalid: abort\n").build()
    deliver(staff, hr=f"{HR} a,7,,,, b,x,,,,").build(ok=False)
    assert staff.rows("FROM objects.Team") == [("Ops", 1)]
    deliver(staff, hr=f"{HR} a,7,,,, b,8,,,,").build("objects.Team")
    assert staff.rows("FROM objects.Team") == [("Ops", 7)]
