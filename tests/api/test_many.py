"""Properties with `many: true` in the API and the console."""

import pytest
from club import Replica, api_of
from contacts import ADAS, PEOPLE

USES = """
{object: Box, key: id, properties: {id: {type: integer}, sizes: {type: number, scale: 2, many: true}}}
---
action: pack
object: Box@1
creates: true
parameters: {sizes: {type: number, scale: 2, many: true, default: [1, 2.5]}}
set: {sizes: $sizes}
---
{action: replace, object: Person@1, parameters: {emails: {type: text, many: true}}, set: {emails: $emails}}
---
query: having
parameters: {wanted: {type: text, many: true}}
sql: SELECT number, emails FROM objects."Person@1" WHERE list_has_any(emails, $wanted) ORDER BY 1
---
{role: office, objects: [Person@1, Box@1], actions: [add, drop, replace, pack]}
"""


def build_office(scratch):
    scratch.write(PEOPLE | {"ontology/uses.yaml": USES})
    scratch.edit("ontology/person.yaml", "rules:", "identity: {keys: [emails]}\nrules:").build()


@pytest.fixture(scope="module")
def reader(built_once, tmp_path_factory):
    with api_of(built_once(build_office).copy_to(tmp_path_factory.mktemp("people")), "office") as client:
        yield client


@pytest.fixture
def api(built):
    with api_of(built(build_office), "office") as client:
        yield client


@pytest.mark.parametrize(
    ("condition", "keys"),
    [
        ({"eq": "c@y"}, ["P1"]),
        ({"ne": "c@y"}, ["P2", "P3"]),
        ({"in": ["d@x", "f@z"]}, ["P1", "P2"]),
        ({"in": []}, []),
        ({"contains": "@X"}, ["P1", "P2"]),
        ({"contains": "x; c"}, []),
        ({"gt": "e"}, ["P1"]),
        ({"is_null": True}, ["P3"]),
        ({"is_null": False}, ["P1", "P2"]),
    ],
)
def test_a_filter_is_about_any_of_the_values(reader, condition, keys):
    assert reader.keys("Person", where={"emails": condition}) == keys
    assert reader.keys("Person", where={"not": {"emails": condition}}) == sorted({"P1", "P2", "P3"} - set(keys))


def test_a_set_is_searched_and_grouped_by_each_value_but_not_sorted_by(reader):
    assert reader.keys("Person", text="f@z") == ["P1"]
    groups = reader.post("/objects/Person/aggregate", group_by=["domains"])["items"]
    assert [tuple(each.values()) for each in groups] == [("x", 2), ("y", 1), ("z", 1), (None, 1)]
    assert "several values" in reader.post("/objects/Person/search", 422, order_by=["emails"])["detail"]
    reader.post("/objects/Person/aggregate", 422, metrics={"first": {"min": "emails"}})


def test_a_set_is_an_array_and_each_value_has_its_history_and_trace(reader):
    assert [reader.properties("Person", key)["emails"] for key in ("P1", "P3")] == [ADAS, []]
    history = reader.get("/objects/Person/P2/history")["items"]
    assert [row["value"] for row in history if row["property"] == "emails"] == ["d@x"]
    trace = reader.get("/objects/Person/P1/trace/emails")
    assert (trace["value"], trace["values"][1]["records"]) == (ADAS, ["crm:P1", "shop:ada"])
    assert reader.get("/objects/Person/P3/trace/domains")["value"] == []
    found = reader.post("/queries/having", parameters={"wanted": ["d@x", "nobody"]})["items"]
    assert found == [{"number": "P2", "emails": ["d@x"]}]


def test_matching_on_request_takes_one_value_or_several(reader):
    for given, keys in [("e@z", ["P1"]), (["d@x", "f@z", "new@x"], ["P1", "P2"]), (["new@x"], [])]:
        found = reader.post("/match/Person", properties={"emails": given})["items"]
        assert [(each["key"], each["shared"]) for each in found] == [(key, ["emails"]) for key in keys]


def test_an_action_on_a_set_shows_at_once_and_stays_the_same_after_a_build(api):
    replica = Replica(api, "Person")
    replica.catch_up()
    assert api.act("add", "P3", email="g@w")["set"] == {"emails": ["g@w"]}
    api.act("drop", "P1", email="c@y")
    api.act("replace", "P2", emails=["z@w", 'a, "b"@w', "z@w"])
    api.act("replace", "P2", 409, emails=["broken"])
    assert api.act("pack", 1, sizes=[10, 0.1, "9"])["set"] == {"sizes": ["0.10", "9.00", "10.00"]}
    api.act("pack", 2)
    api.act("pack", 3, sizes=[])
    api.act("pack", 4, 422, sizes=[1, "x"])
    for _ in ("live", "built"):
        people = api.objects("Person")
        assert [each["emails"] for each in people.values()] == [["b@x", "e@z", "f@z"], ['a, "b"@w', "z@w"], ["g@w"]]
        assert api.keys("Person", where={"domains": {"eq": "w"}}) == ["P2", "P3"]
        assert [each["sizes"] for each in api.objects("Box").values()] == [
            ["0.10", "9.00", "10.00"],
            ["1.00", "2.50"],
            [],
        ]
        assert api.keys("Box", where={"sizes": {"gte": 9.5}}) == ["1"]
        assert api.get("/objects/Box/2/trace/sizes")["value"] == ["1.00", "2.50"]
        replica.catch_up()
        assert replica.objects == people
        api.scratch.build()
    summaries = [each["summary"] for each in api.get("/decisions")["items"]]
    assert "Ran drop on P1: emails loses c@y" in summaries


def test_the_console_shows_each_value_with_its_record(reader):
    def text(path, **query):
        return reader.console.get(path, **query).text

    assert "emails b@x crm:P1 Trace c@y crm:P1 c@y shop:ada e@z shop:ada" in text("/object/Person", key="P1")
    assert "b@x crm:P1 c@y crm:P1 shop:ada e@z shop:ada" in text("/trace/Person", key="P1", property="emails")
    assert text("/search", q="a@x").endswith("P1 Ada emails a@x former value")
    assert "P1,Ada,b@x; c@y; e@z; f@z,4" in text("/download/Person", format="csv")
    assert "crm.csv:4" in text("/rejects/Person", record="crm:P2", property="emails")
