"""Tokens, roles and limits."""

import json
import re

import pytest
from club import SECRETS, ApiClient, api_of
from office import TOKEN
from projects import until

from forge_dagster.api.app import ROUTES

#: For each route, a request about members that the role `office` may make.
REQUESTS = {
    "POST /objects/{type}/search": ("/objects/Member/search", {"text": "Bonn"}),
    "POST /objects/{type}/aggregate": ("/objects/Member/aggregate", {"group_by": ["town"]}),
    "GET /objects/{type}/{key}": ("/objects/Member/M1", None),
    "GET /objects/{type}/{key}/links/{link}": ("/objects/Team/2/links/visits", None),
    "GET /objects/{type}/{key}/history": ("/objects/Member/M1/history", None),
    "GET /objects/{type}/{key}/trace/{property}": ("/objects/Member/M1/trace/town", None),
    "GET /changes/{type}": ("/changes/Member", None),
    "POST /match/{type}": ("/match/Member", {"properties": {"town": "Bonn"}}),
    "POST /actions/{name}": ("/actions/spend", {"key": "M1", "parameters": {"amount": 1}, "dry_run": True}),
    "POST /queries/{name}": ("/queries/in_town", {"parameters": {"town": "Bonn"}}),
    "GET /reviews": ("/reviews", None),
    "POST /reviews": ("/reviews", {"type": "Member", "left_record": "crm:1", "right_record": "x", "verdict": "reject"}),
    "GET /conflicts": ("/conflicts", None),
    "POST /conflicts/{id}": ("/conflicts/none", {"choose": "1", "reason": "r"}),
    "GET /decisions": ("/decisions", None),
    "POST /decisions/{id}/undo": ("/decisions/99/undo", {}),
    "GET /openapi.json": ("/openapi.json", None),
}
LISTS = ("GET /reviews", "GET /conflicts", "GET /decisions", "GET /openapi.json")
DECIDING = ("POST /reviews", "POST /conflicts/{id}", "POST /decisions/{id}/undo")


def send(client, route):
    path, body = REQUESTS[route]
    return client.send(route.split()[0], path, json=body)


def test_every_route_is_tried():
    assert set(REQUESTS) == {f"{route.method} {route.path}" for route in ROUTES}


def test_every_route_against_every_kind_of_role(api):
    api.post("/actions/join", parameters={"name": "Zorbo", "email": "hush9@x.org"}, reason="Quux asked")
    nobody, analyst, guest = ApiClient(None, api.url, {}), api.in_role("analyst"), api.in_role("guest")
    for route in REQUESTS:
        answers = [send(client, route) for client in (nobody, guest, analyst, api)]
        expected = [401, 200 if route in LISTS else 403, 403 if route in DECIDING else 200, 200]
        if route in DECIDING:
            expected[3] = 403 if "undo" in route else 404
        assert [answer.status_code for answer in answers] == expected, route
        for answer in answers[:3]:
            assert not re.search("|".join(SECRETS), answer.text, re.IGNORECASE), route
            assert ".yaml" not in answer.text
        if route in LISTS:
            assert "Member" not in answers[1].text, route


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("search", {"where": {"or": [{"town": {"eq": "x"}}, {"not": {"NAME": {"is_null": True}}}]}}),
        ("search", {"order_by": ["-email"]}),
        ("search", {"select": ["name"]}),
        ("aggregate", {"group_by": ["name"]}),
        ("aggregate", {"where": {"name": {"contains": "z"}}}),
        ("aggregate", {"metrics": {"n": {"count": "email"}}}),
    ],
)
def test_a_masked_property_cannot_be_asked_about(reader, route, body):
    assert reader.in_role("analyst").post(f"/objects/Member/{route}", 403, **body)["code"] == "access_denied"


def test_a_masked_property_is_left_out_and_gives_no_sign_of_changing(api, club):
    analyst = api.in_role("analyst")
    assert not {"name", "email"} & analyst.properties("Member", "M1").keys()
    assert analyst.get("/objects/Member/M1/links/visits")["items"][0]["link"] == {"times": 3}
    assert analyst.keys("Member", text="Zorba") == []
    assert analyst.post("/actions/join", parameters={"name": "N"}, dry_run=True)["set"] == {"credit": "0.00"}
    assert "name" not in analyst.post("/objects/Member/search", 422, order_by=["nme"])["detail"]
    analyst.get("/objects/Member/M1/trace/name", 403)
    cursor = analyst.get("/changes/Member")["cursor"]
    club.edit("crm.csv", "Zorbanne", "Zorbella").build()
    assert analyst.get("/changes/Member", since=cursor)["items"] == []


def test_with_masked_keys_objects_can_only_be_searched_and_counted(club):
    club.edit("ontology/club.yaml", "number: {type: text}", "number: {type: text, markings: [personal]}").build()
    with api_of(club, "analyst") as analyst:
        answers = {route: send(analyst, route) for route in REQUESTS}
        first = analyst.post("/objects/Member/search", limit=2)
        rest = analyst.post("/objects/Member/search", page=first["next_page"])
    allowed = {route for route, answer in answers.items() if answer.status_code != 403} - set(LISTS)
    assert allowed == {"POST /objects/{type}/search", "POST /objects/{type}/aggregate", "POST /queries/{name}"}
    assert not any(re.search(r"\bM[123]\b", answer.text) for answer in answers.values())
    assert [item["key"] for item in first["items"] + rest["items"]] == [None] * 5


def test_a_token_is_stored_as_a_hash_expires_and_is_revoked_at_once(api, club):
    made = json.loads(club.forge("token", "create", "shop", "--role", "GUEST", "--expires", "2d", "--json").stdout)
    shop = ApiClient(club, api.url, {"Authorization": f"bearer {made['token']}"})
    shop.get("/objects/Team/1")
    assert not any(made["token"].encode() in file.read_bytes() for file in club.root.rglob("*") if file.is_file())
    assert "already" in club.forge("token", "create", "Shop", "--role", "guest", status=2).stderr
    assert 'Did you mean "guest"' in club.forge("token", "create", "b", "--role", "gust", status=2).stderr
    assert (
        "not in the future"
        in club.forge("token", "create", "b", "--role", "guest", "--expires", "2020-01-01", status=2).stderr
    )
    club.forge("token", "revoke", "shop")
    assert shop.get("/objects/Team/1", 401)["detail"] == "This token is revoked."
    assert api.in_role("guest", expires="0.000001s").get("/objects/Team/1", 401)["detail"] == "This token is expired."
    assert re.search(r"shop +guest +revoked", club.forge("token", "list").stdout)
    assert ApiClient(club, api.url, {"Authorization": f"Bearer {TOKEN}"}).get("/objects/Team/1", 401)


def test_a_token_whose_role_has_left_the_project_may_do_nothing(api, club):
    guest = api.in_role("guest")
    club.edit("ontology/uses.yaml", "role: guest", "role: visitor")
    until(lambda: guest.send("GET", "/objects/Team/1").status_code == 403)


def test_behind_a_proxy_a_decision_is_credited_to_its_user(club):
    with api_of(club, "office", proxy=True) as api:
        headers = {"X-Forge-Token": TOKEN, "X-User": "ada", "X-Role": "staff, analyst"}
        ada = ApiClient(club, api.url, headers)
        ada.act("spend", "M1", amount=1)
        ada.act("move", "M1", 403, town="x")
        ada.post("/actions/spend", 403, {"Sec-Fetch-Site": "cross-site"}, key="M1", parameters={"amount": 1})
        ApiClient(club, api.url, headers | {"X-Forge-Token": "guessed"}).get("/objects/Team/1", 401)
    assert club.rows("SELECT decided_by FROM forge.decisions") == [("ada",)]


def nested(depth):
    return {"not": nested(depth - 1)} if depth else {}


def test_a_request_past_a_limit_is_refused(reader):
    assert reader.post("/objects/Team/search", 413, text="x" * (1 << 20))["code"] == "limit_exceeded"
    assert reader.send("POST", "/objects/Team/search", data=iter([b" " * (1 << 19)] * 3)).status_code == 413
    for where in (nested(17), nested(500), {"id": {"in": list(range(1001))}}, {"or": [{}] * 101}):
        assert reader.post("/objects/Team/search", 422, where=where)["code"] == "limit_exceeded"
    for body in (b"[" * 100_000, b'{"limit": NaN}', b"\xff", b'{"limit": 1e99999999999999999999}', b"[]"):
        assert reader.send("POST", "/objects/Team/search", data=body).status_code == 422
    huge = b'{"where": {"id": {"eq": 1e999999999}}}'
    assert reader.send("POST", "/objects/Team/search", data=huge).status_code == 422


@pytest.mark.slow
def test_slow_queries_and_hasty_callers_are_refused_and_others_are_served(club):
    slow = "{query: slow, sql: 'SELECT sum(hash(range)) FROM range(1000000000000)'}"
    large = "{query: large, sql: 'FROM range(10001)'}"
    club.write({"ontology/more.yaml": f"{slow}\n---\n{large}"})
    with api_of(club, "guest", seconds=2, rate=3) as api:
        assert "longer than a request may" in api.post("/queries/slow", 422)["detail"]
        assert "at most 10,000 rows" in api.post("/queries/large", 422)["detail"]
        answers = [api.send("GET", "/objects/Team/1") for _ in range(50)]
        assert {(answer.status_code, answer.headers.get("Retry-After")) for answer in answers} == {
            (200, None),
            (429, "1"),
        }
        api.in_role("guest").get("/objects/Team/1")
