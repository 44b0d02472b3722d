"""The generated client against a real server."""

import dataclasses
import pickle
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from clients import connect
from club import ODD_KEY, api_of


@pytest.fixture
def members(package, reader):
    return connect(package, reader).objects.Member


@pytest.fixture
def props(package):
    return package.Member.props


@pytest.fixture
def small_pages(package, monkeypatch):
    monkeypatch.setattr(package.runtime.objects, "_PAGE_SIZE", 2)


def keys(objects):
    return [each.key for each in objects]


def test_an_object_has_python_values(package, members):
    member = members.get("M1")
    assert member == package.MemberV1(
        key="M1",
        number="M1",
        name="Zorba Adler",
        email="hush1@x.org",
        town="Bonn",
        credit=Decimal("10.50"),
        joined=date(2020, 2, 29),
        seen=datetime(2024, 3, 31, 10, tzinfo=UTC),
        home={"type": "Point", "coordinates": [7.1, 50.7]},
        team=1,
        is_rich=False,
    )
    assert str(member.credit) == "10.50"
    with pytest.raises(dataclasses.FrozenInstanceError):
        member.town = "Ulm"


def test_a_key_stays_one_part_of_the_path(members):
    assert members.get(ODD_KEY).key == ODD_KEY
    assert keys(members.members(ODD_KEY)) == ["2"]
    assert members.find("M1").key == members.get("web:1").key == "M1"
    assert [members.find(key) for key in ("M9", "..", "M1/history", "M1?x=1", "M1#", "search", "")] == [None] * 7


def test_filters(members, props):
    def found(condition):
        return set(keys(members.where(condition)))

    assert found((props.town == "Bonn") & (props.credit > Decimal("0.10"))) == {"M1"}
    assert found((props.credit >= 99) | (props.joined < date(2021, 1, 1))) == {"M1", "M3"}
    assert found(~props.home.is_null()) == found(props.seen <= datetime(2024, 3, 31, 10, tzinfo=UTC)) == {"M1"}
    assert found((props.town != "Bonn") & props.name.contains("ZORB")) == {"M3"}
    assert found(props.number.is_in(iter(["M2", ODD_KEY]))) == {"M2", ODD_KEY}
    assert keys(members.search("bonn").where(props.team == 1).search("berg")) == ["M2"]

    long_chain = props.number == "M3"
    for number in range(30):
        long_chain |= props.number == f"X{number}"
    assert found(long_chain) == {"M3"}


def test_a_mistake_in_a_filter_is_no_silent_other_filter(members, props):
    with pytest.raises(TypeError, match="Combine filters with &"):
        members.where(1 < props.credit < 5)
    with pytest.raises(TypeError, match=r"MemberV1\.props"):
        members.where(members.get("M1").town == "Bonn")
    with pytest.raises(TypeError, match="several values"):
        props.town.is_in("Bonn")
    with pytest.raises(ValueError, match="has no time zone"):
        members.where(props.seen > datetime(2024, 1, 1)).first()


def test_order_and_pages(members, props, small_pages):
    ordered = members.order_by(props.credit.desc(), props.number)
    assert keys(ordered) == keys(ordered) == ["M3", "M1", "M2", ODD_KEY, "web:2"]
    first = ordered.page(3)
    last = ordered.page(3, first.next_page)
    assert (keys(first.items + last.items), last.next_page) == (keys(ordered), None)
    assert ordered.first().key == "M3"
    assert members.where(props.town == "Rom").first() is None
    assert [row[props.credit] for row in ordered.select(props.credit)][2:4] == [Decimal("0.10"), None]


def test_aggregates(package, members, props):
    total, latest, mean = props.credit.sum(), props.joined.max(), props.credit.avg()
    rows = members.aggregate(total, latest, mean, package.count(), group_by=[props.town])
    assert [(row[props.town], row[total], row[latest], row[mean], row[package.count()]) for row in rows] == [
        ("Bonn", Decimal("10.60"), date(2021, 1, 1), 5.3, 2),
        ("Ulm", Decimal("99.00"), None, 99, 1),
        (None, None, None, None, 2),
    ]
    assert (members.count(), members.where(props.town == "Rom").count()) == (5, 0)


def test_links_lead_both_ways(package, reader, members):
    teams = connect(package, reader).objects.Team
    assert keys(teams.members(1))[:2] == ["M1", "M2"]
    assert list(members.members("M1")) == [package.Team(key="1", id=1, title="Rowing")]
    assert keys(teams.visits(10)) == ["M1", "M2"]
    visits = [(team.title, visit.times, visit.note) for team, visit in members.visits_with_properties("M1")]
    assert visits == [("Chess", 3, "hush note"), ("Choir", 1, None)]


def test_history_and_trace(members, props, small_pages):
    history = list(members.history("M2"))
    towns = [(each.value, each.valid_from.year, each.valid_to is None) for each in history if each.property == "town"]
    assert towns == [("Kiel", 2020, False), ("Bonn", 2023, True)]
    assert {each.value for each in history if each.property == "credit"} == {Decimal("0.10")}
    trace = members.trace("M1", props.joined)
    assert (trace.value, trace.exact, trace.counts) == (date(2020, 2, 29), True, {"crm": 1})
    assert (trace.origins[0]["file"], trace.origins[0]["line"]) == ("crm.csv", 2)


def test_matching(members):
    [match] = members.match(email="hush2@x.org")
    assert (match.key, match.is_match, match.shared) == ("M2", True, ["email"])
    likeliest = members.match(name="Zorbanne Cole", town="Ulm")[0]
    assert likeliest.key == "M3"
    assert {each.property: each.found for each in likeliest.evidence if each.weight > 0}["town"] == "Ulm"


def test_named_queries(package, reader):
    queries = connect(package, reader).queries
    assert [row.number for row in queries.in_town(town="Bonn")] == ["M1", "M2"]
    rich = package.InTownRow(number="M1", name="Zorba Adler", credit=Decimal("10.50"))
    assert queries.in_town(town="Bonn", least=Decimal(1)) == [rich]
    assert [row.number for row in queries.at(valid_at=date(2021, 1, 1)).in_town(town="Kiel")] == ["M2"]


def test_errors_have_the_problem(package, reader, props):
    analyst = connect(package, reader.in_role("analyst"))
    assert analyst.objects.Member.get("M1").name is None
    with pytest.raises(package.AccessDeniedError):
        analyst.objects.Member.where(props.name == "Zorba Adler").first()
    with pytest.raises(package.InvalidError, match="credit cannot be compared"):
        analyst.objects.Member.where(props.credit == "much").first()
    with pytest.raises(package.UnauthorizedError):
        package.Client(reader.url, "unknown").objects.Team.get(1)
    with pytest.raises(package.NotFoundError) as raised:
        analyst.objects.Member.get("M9")
    error = pickle.loads(pickle.dumps(raised.value))
    assert (str(error), error.status, error.code) == ('There is no Member "M9".', 404, "not_found")
    assert error.fields == {"type": "Member"}


def test_actions_and_both_time_axes(package, api):
    client = connect(package, api)
    members, actions = client.objects.Member, client.actions
    trial = actions.spend("M1", amount=Decimal("0.25"), dry_run=True)
    assert (trial.decision, trial.set) == (None, {"credit": Decimal("10.25")})
    once, again = (actions.spend("M1", amount=Decimal("0.5"), idempotency_key="Rechnung № 1") for _ in range(2))
    assert once == again
    assert members.get("M1").credit == 10
    client.undo(once.decision)
    assert members.get("M1").credit == Decimal("10.5")

    before, home = datetime.now(UTC), {"type": "Point", "coordinates": [9.5, 48.25]}
    actions.move("M2", town="Ulm", home=home, valid_from=date(2024, 1, 1), reason="She called")
    assert members.get("M2").home == home
    assert [members.at(valid_at=date(year, 6, 1)).get("M2").town for year in (2022, 2024)] == ["Kiel", "Ulm"]
    assert members.at(valid_at="2024-06-01").at(known_at=before).get("M2").town == "Bonn"
    assert "She called" in [each.reason for each in members.history("M2")]

    joined, founded = actions.join(name="Quux Eder"), actions.found(7, title="Go")
    assert actions.visit(joined.key, founded.key).set == {"times": 1}
    assert keys(members.visits(joined.key)) == ["7"]
    actions.unvisit(joined.key, 7)
    assert keys(members.visits(joined.key)) == []
    with pytest.raises(package.RefusedError, match="Pay out first"):
        actions.leave("M3")
    with pytest.raises(TypeError, match="takes no argument dryrun"):
        actions.leave("M1", dryrun=True)


def test_the_change_feed(package, api):
    client = connect(package, api)
    members = client.objects.Member
    batches = list(members.changes(batch_size=2))
    assert [len(batch.items) for batch in batches] == [2, 2, 1]
    assert [change.object for batch in batches for change in batch.items] == list(members)

    client.actions.leave("M1")
    client.actions.move("M2", town="Ulm")
    [batch] = members.changes(batches[-1].cursor)
    changes = [(each.key, each.kind, each.object) for each in batch.items]
    assert changes == [("M1", "removed", None), ("M2", "changed", members.get("M2"))]


@pytest.mark.slow
def test_a_request_over_the_rate_limit_is_repeated(package, club):
    with api_of(club, "office", rate=1) as api:
        teams = connect(package, api).objects.Team
        assert [teams.get(1).title for _ in range(3)] == ["Rowing"] * 3


@pytest.mark.slow
def test_a_client_keeps_working_after_a_migration(package, club):
    club.edit("ontology/club.yaml", "title: {type: text}", "name: {type: text}")
    club.edit("ontology/club.yaml", "object: Team@1, reads", "object: Team, reads")
    club.edit("ontology/club.yaml", "title: title", "name: title")
    club.edit("ontology/club.yaml", "  team: {type", "  age: {type: integer}\n  team: {type")
    club.edit("ontology/uses.yaml", "office, objects: [Member@1, Team@1]", "office, objects: [Member@2, Team@2]")
    club.write({"ontology/teams.yaml": "{migration: Team, to: 2, forward: {name: title}, backward: {title: name}}"})
    club.edit("ontology/club.yaml", "{times: {type: integer}", "{count: {type: integer}")
    club.edit("ontology/club.yaml", "link: visits, reads", "link: visits@1, reads")
    club.edit("ontology/uses.yaml", "link: visits, creates", "link: visits@1, creates")
    club.write({"ontology/v.yaml": "{migration: visits, to: 2, forward: {count: times}, backward: {times: count}}"})
    club.build()
    with api_of(club, "office") as api:
        assert api.properties("Team", 1) == {"id": 1, "name": "Rowing"}
        assert "age" in api.properties("Member", "M1")
        client = connect(package, api)
        teams, rowing = client.objects.Team, package.Team(key="1", id=1, title="Rowing")
        assert teams.get(1) == teams.where(package.Team.props.title == "Rowing").first() == rowing
        assert list(client.objects.Member.members("M1")) == [rowing]
        assert next(teams.changes()).items[0].object == rowing
        assert [visit.times for _, visit in client.objects.Member.visits_with_properties("M1")] == [3, 1]
        assert [each.value for each in teams.history(1) if each.property == "title"] == ["Rowing"]
        assert teams.trace(1, package.Team.props.title).value == "Rowing"
        assert client.objects.Member.get("M1").town == "Bonn"
        assert client.actions.found(7, title="Go").set == {"title": "Go"}
        assert teams.get(7).title == "Go"
        assert "Go" in [row.title for row in client.queries.titles()]
