from datetime import date

import pyarrow as pa
import pytest
from club import CLUB, ODD_KEY, path_of

from forge_dagster.core.errors import InvalidError


def test_values_keep_their_json_types(reader):
    assert reader.get("/objects/Member/M1") == {
        "key": "M1",
        "properties": {
            "number": "M1",
            "name": "Zorba Adler",
            "email": "hush1@x.org",
            "town": "Bonn",
            "credit": "10.50",
            "joined": "2020-02-29",
            "seen": "2024-03-31T10:00:00+00:00",
            "home": {"type": "Point", "coordinates": [7.1, 50.7]},
            "team": 1,
            "is_rich": False,
        },
    }


@pytest.mark.parametrize(
    ("type_", "given", "key"),
    [("Member", ODD_KEY, ODD_KEY), ("member@1", "web:1", "M1"), ("Team", "010", "10"), ("Team", "2", "2")],
)
def test_a_key_may_be_any_text_or_an_alias(reader, type_, given, key):
    assert reader.get(path_of("objects", type_, given))["key"] == key


def test_what_does_not_exist_is_404_and_the_code_tells_an_object_from_a_name(reader):
    for path in ("Member/M9", "Team/1.5", "Team/x", "Member/M9/history", "Member/M9/links/visits"):
        assert reader.get(f"/objects/{path}", 404)["code"] == "not_found"
    for path in (
        *("/objects/Nothing/1", "/objects/Member@2/M1", "/objects/Member@/M1", "/objects/visits/M1"),
        *("/objects/Member/M1/links/none", "/objects/Member/M1/links/visits@2", "/objects/Member/M1/links/members@1"),
        *("/objects/Member/M1/trace/none", "/changes/None", "/nothing", ""),
    ):
        assert reader.get(path, 404)["code"] == "unknown_name"


@pytest.mark.parametrize(
    ("condition", "keys"),
    [
        ({"gt": "0.099", "lt": "0.101"}, ["M2"]),
        ({"gte": "0.101", "lte": "10.509"}, ["M1"]),
        ({"gt": "0.101", "lte": "10.499"}, []),
    ],
)
def test_a_range_may_have_more_digits_than_its_property(reader, condition, keys):
    assert reader.keys("Member", where={"credit": condition}) == keys


def test_reads_take_a_valid_time(reader):
    assert reader.properties("Member", "M2", valid_at="2022-06-01")["town"] == "Kiel"
    assert reader.keys("Member", where={"town": {"eq": "Kiel"}}, valid_at="2022-06-01") == ["M2"]
    assert reader.keys("Member", where={"town": {"eq": "Kiel"}}) == []
    assert reader.post("/objects/Member/aggregate?valid_at=2019-01-01")["items"] == [{"count": 2}]
    reader.get("/objects/Member/M2", 404, valid_at="2019-01-01")
    reader.get("/objects/Member/M2", 404, known_at="2019-01-01")
    assert "is not a time" in reader.get("/objects/Member/M2", 422, valid_at="soon")["detail"]


def test_search(reader):
    where = {"or": [{"credit": {"gte": 10.5}}, {"not": {"town": {"is_null": False}}}], "team": {"in": [1, "2"]}}
    assert reader.keys("Member", where=where, order_by=["-credit"]) == ["M3", "M1", ODD_KEY]
    assert reader.keys("Member", text="bonn zorba") == ["M1"]
    assert reader.post("/objects/Team/search", select=["title"], limit=1)["items"] == [
        {"key": "1", "properties": {"title": "Rowing"}}
    ]


@pytest.mark.parametrize("order_by", [[], ["-title"]])
def test_pages_give_each_object_once(reader, order_by):
    assert list(reader.objects("Team", order_by=order_by, limit=1)) == reader.keys("Team", order_by=order_by)


def test_pages_come_from_one_state_whatever_is_built_or_decided(api, club):
    before = api.objects("Member", order_by=["town"])
    first = api.post("/objects/Member/search", order_by=["town"], limit=2)
    api.act("move", "M3", town="Aachen")
    club.write({"crm.csv": CLUB["crm.csv"].replace("Quuxa Dorn,hush4@x.org,", "Quuxa Dorn,hush4@x.org,Aalen")}).build()
    rest = api.post("/objects/Member/search", order_by=["town"], page=first["next_page"])
    assert [(item["key"], item["properties"]) for item in first["items"] + rest["items"]] == list(before.items())
    assert api.keys("Member", order_by=["town"])[:2] == ["M3", ODD_KEY]
    assert "not one of this request" in api.post("/objects/Member/search", 422, page=first["next_page"])["detail"]


def test_aggregates(reader):
    metrics = {
        "n": {"count": "*"},
        "sum": {"sum": "credit"},
        "last": {"max": "joined"},
        "t": {"count_distinct": "team"},
    }
    body = {"group_by": ["town"], "metrics": metrics, "where": {"town": {"ne": "Ulm"}}}
    assert reader.post("/objects/Member/aggregate", **body)["items"] == [
        {"town": "Bonn", "n": 2, "sum": "10.60", "last": "2021-01-01", "t": 1},
        {"town": None, "n": 2, "sum": None, "last": None, "t": 1},
    ]
    first = reader.post("/objects/Member/aggregate", limit=1, **body)
    assert reader.post("/objects/Member/aggregate", page=first["next_page"], **body)["items"][0]["town"] is None


@pytest.mark.parametrize(
    ("route", "body", "said"),
    [
        ("search", {"wher": {}}, 'Did you mean "where"?'),
        ("search", {"where": {"twon": {"eq": "x"}}}, 'Did you mean "town"?'),
        ("search", {"where": {"credit": {"eq": "0.001"}}}, "no valid number with 2 decimal places"),
        ("search", {"where": {"town": "Bonn"}}, "no valid operator"),
        ("search", {"where": {"town": {"eq": "\0"}}}, "a character that no text can have"),
        ("search", {"order_by": ["credit; --"]}, "has no property"),
        ("search", {"limit": 1001}, "limit: Input should be less than or equal to 1000"),
        ("search", {"page": "e30"}, "not one of this request"),
        ("aggregate", {"metrics": {"x": {"sum": "town"}}}, "sum takes a number"),
        ("aggregate", {"metrics": {"x": {"median": "credit"}}}, "needs one function"),
        ("aggregate", {"group_by": ["town"], "metrics": {"town": {"count": "*"}}}, "both a group and a metric"),
        ("aggregate", {"group_by": ["home"]}, "geometry"),
    ],
)
def test_a_wrong_request_says_what_is_wrong(reader, route, body, said):
    assert said in reader.post(f"/objects/Member/{route}", 422, **body)["detail"]


def test_links_lead_both_ways(reader):
    assert reader.get("/objects/Member/web:1/links/visits")["items"] == [
        {"key": "2", "properties": {"id": 2, "title": "Chess"}, "link": {"times": 3, "note": "hush note"}},
        {"key": "10", "properties": {"id": 10, "title": "Choir"}, "link": {"times": 1, "note": None}},
    ]
    assert reader.linked("Member", "M1", "members") == ["1"]
    first = reader.get("/objects/Team/10/links/visits", limit=1)
    assert [first["items"][0]["key"], *reader.linked("Team", 10, "visits", page=first["next_page"])] == ["M1", "M2"]
    reader.get("/objects/Team/10/links/visits", 422, direction="to")


def test_history_and_trace(reader):
    history = reader.get("/objects/Member/M2/history")["items"]
    assert [(row["value"], row["valid_to"], row["in_force"]) for row in history if row["property"] == "town"] == [
        ("Kiel", "2023-01-01T00:00:00+00:00", False),
        ("Bonn", None, True),
    ]
    assert [row["value"] for row in history if row["property"] == "team"] == [1]
    trace = reader.get("/objects/Member/M1/trace/home")
    assert trace["value"] == {"type": "Point", "coordinates": [7.1, 50.7]}
    assert trace["origins"] == [{"source": "crm", "file": "crm.csv", "line": 2, "delivery": 1}]


def test_a_named_query_takes_parameters_and_gives_json_or_arrow(reader):
    assert reader.post("/queries/in_town", parameters={"town": "Bonn", "least": 0.11})["items"] == [
        {"number": "M1", "name": "Zorba Adler", "credit": "10.50"}
    ]
    assert reader.post("/queries/in_town", parameters={"town": "x' OR 'a' = 'a"})["items"] == []
    assert reader.post("/queries/in_town", 422)["detail"] == "in_town needs the parameter town."
    stream = reader.send("POST", "/queries/titles", headers={"Accept": "application/vnd.apache.arrow.stream"})
    assert pa.ipc.open_stream(stream.content).read_all() == reader.scratch.project.query("titles")
    reader.post("/queries/SELECT 1", 404)


def test_python_and_the_command_line_give_a_query_its_parameters(reader):
    club = reader.scratch
    sql = "SELECT number, '$town' FROM objects.Member(valid_at := $at) WHERE town = $town AND number IN $numbers"
    assert club.rows(sql, params={"town": "Kiel", "at": date(2022, 1, 1), "numbers": ["M2"]}) == [("M2", "$town")]
    assert club.rows("SELECT $x", params={"x": "'); FROM t; -- $x"}) == [("'); FROM t; -- $x",)]
    assert "M1" in club.forge("query", "in_town", "--param", "town=Bonn", "--param", "least=1").stdout
    for query, params, said in [
        ("SELECT 1,\n$x", {}, "query:2: .x has no value"),
        ("SELECT $town", {"town": 1, "twon": 1}, 'Did you mean "town"'),
        ("SELECT $x", {"x": object()}, "cannot be a"),
        ("FROM $file", {"file": "crm.csv"}, "syntax error"),
        ("in_town", {"town": "Bonn", "least": "much"}, "least cannot be"),
    ]:
        with pytest.raises(InvalidError, match=said):
            club.project.query(query, params=params)
