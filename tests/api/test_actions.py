from concurrent.futures import ThreadPoolExecutor

import pytest
from club import CLUB, api_of
from projects import until
from receiver import receiver


def everything(api):
    """Return all that a caller can read of the present."""
    members, teams = api.objects("Member"), api.objects("Team")
    links = {(key, link): api.linked("Team", key, link) for key in teams for link in ("members", "visits")}
    return members, teams, links


def test_an_edit_shows_at_once_on_derived_values_searches_links_and_in_the_console(api, club):
    home = {"type": "Point", "coordinates": [8.5, 47.25]}
    assert api.act("move", "web:1", town="Zürich", home=home) == {
        "decision": 1,
        "action": "move",
        "type": "Member",
        "key": "M1",
        "effect": "edits",
        "set": {"town": "Zürich", "home": home},
        "notification": None,
    }
    assert api.act("spend", "M3", amount=49.01)["set"] == {"credit": "49.99"}
    api.act("assign", "M2", team=10)

    assert api.properties("Member", "M3")["is_rich"] is False
    assert api.keys("Member", text="zurich") == ["M1"]
    assert api.linked("Team", 10, "members") == ["M2"]
    assert api.post("/queries/in_town", parameters={"town": "Zürich"})["items"][0]["number"] == "M1"
    assert api.get("/objects/Member/M1/trace/town")["edits"][0]["decision"] == 1
    assert "Zürich" in api.console.get("/object/Member", key="M1").text
    live = everything(api)
    club.build()
    assert everything(api) == live


@pytest.mark.slow
def test_objects_and_links_are_created_and_removed(api, club):
    new = api.act("join", name="Nova")["key"]
    assert api.act("found", 7, title="Judo")["effect"] == "creates"
    api.act("assign", new, team=7)
    api.act("visit", [new, 7], times=2)
    api.act("unvisit", "M1|10")
    api.act("leave", "M2")

    assert api.get("/objects/Team/7/links/visits")["items"][0]["link"]["times"] == 2
    assert (api.linked("Team", 7, "members"), api.linked("Team", 10, "visits")) == ([new], [])
    api.get("/objects/Member/M2", 404)
    assert api.properties("Member", "M2", valid_at="2024-01-01")["town"] == "Bonn"
    assert any(row["value"] == "Kiel" for row in api.get("/objects/Member/M2/history")["items"])
    live = everything(api)
    club.build()
    assert everything(api) == live
    assert club.project.verify().ok
    assert club.rows("SELECT title FROM objects.Team WHERE id = 7") == [("Judo",)]


@pytest.mark.parametrize(
    ("action", "key", "parameters", "status", "said"),
    [
        ("spend", "M1", {"amount": 11}, 409, "below the minimum"),
        ("spend", "M1", {"amount": -990}, 409, "Member needs"),
        ("spend", "M1", {"amount": "much"}, 422, 'amount cannot be "much"'),
        ("spend", "M1", {}, 422, "spend needs the parameter amount."),
        ("spend", None, {"amount": 1}, 422, "needs one key"),
        ("spend", "M9", {"amount": 1}, 404, 'There is no Member "M9".'),
        ("leave", "M3", {}, 409, "Pay out first."),
        ("join", "M1", {"name": "N"}, 409, "exists already"),
        ("found", None, {"title": "T"}, 422, "needs one key"),
        ("assign", "M1", {"team": 99}, 409, 'there is no Team "99"'),
        ("visit", ["M1", 2], {}, 409, "exists already"),
        ("visit", ["M9", 2], {}, 409, 'there is no Member "M9"'),
        ("visit", "M1", {}, 422, "both ends"),
        ("unvisit", ["M3", 2], {}, 404, "There is no visits"),
        ("fly", "M1", {}, 404, 'There is no action "fly".'),
    ],
)
def test_a_refused_action_says_why_and_records_nothing(reader, action, key, parameters, status, said):
    detail = reader.act(action, key, status, **parameters)["detail"]
    assert said in detail
    assert "--" not in detail
    assert reader.get("/decisions")["items"] == []


def test_a_dry_run_records_nothing_and_a_repeated_request_acts_once(api):
    body = {"key": "M1", "parameters": {"amount": "0.50"}}
    assert api.post("/actions/spend", dry_run=True, **body)["decision"] is None
    once = {"Idempotency-Key": "k"}
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: api.post("/actions/spend", headers=once, **body), range(4)))
    assert all(answer == answers[0] for answer in answers)
    assert api.properties("Member", "M1")["credit"] == "10.00"
    api.post("/actions/spend", 422, once, key="M1", parameters={"amount": 1})
    assert api.in_role("office").post("/actions/spend", headers=once, **body)["set"] == {"credit": "9.50"}


def test_of_actions_at_once_through_two_servers_only_as_many_pass_as_the_rule_allows(api, club):
    with api_of(club, "office") as other, ThreadPoolExecutor(8) as pool:
        body = {"key": "M1", "parameters": {"amount": 3}}
        answers = pool.map(lambda client: client.send("POST", "/actions/spend", json=body), [api, other] * 4)
        assert sorted(answer.status_code for answer in answers) == [200] * 3 + [409] * 5
        assert other.properties("Member", "M1")["credit"] == "1.50"


@pytest.mark.slow
def test_an_undo_shows_at_once_before_and_after_a_build(api, club):
    before = everything(api)
    for builds in (False, True):
        decisions = [api.act("join", name="Nova"), api.act("leave", "M1"), api.act("visit", ["M3", 1])]
        if builds:
            club.build()
        for each in decisions:
            api.post(f"/decisions/{each['decision']}/undo", reason="Wrong")
        assert everything(api) == before
    club.build()
    assert everything(api) == before
    [latest, *_] = api.get("/decisions")["items"]
    assert (latest["state"], latest["undone"]["reason"], latest["made"]["by"]) == ("undone", "Wrong", "office-0")
    api.post(f"/decisions/{latest['id']}/undo", 409)


def test_a_created_object_merges_with_the_record_that_a_source_brings_later(api, club):
    key = api.act("join", name="Nova", email="n@x.org")["key"]
    api.act("visit", [key, 1])
    club.write({"crm.csv": CLUB["crm.csv"] + "5,M5,Nova Ost,n@x.org,Gera,,,,,,2020-01-01\n"}).build()
    assert api.get(f"/objects/Member/{key}") == api.get("/objects/Member/M5")
    assert api.linked("Team", 1, "visits") == ["M5"]
    api.act("unvisit", ["M5", 1])
    assert api.linked("Team", 1, "visits") == []


def test_known_time_tells_before_an_action_from_after_it(api):
    api.act("move", "M1", town="Jena")
    moment = api.get("/decisions")["items"][0]["made"]["at"]
    api.act("move", "M1", town="Gera")
    assert api.properties("Member", "M1", known_at=moment)["town"] == "Jena"
    assert api.properties("Member", "M1", valid_at="2024-01-01")["town"] == "Bonn"
    api.post("/actions/move", key="M1", parameters={"town": "Suhl"}, valid_from="2999-01-01")
    assert [api.properties("Member", "M1", valid_at=at)["town"] for at in (None, "3000-01-01")] == ["Gera", "Suhl"]


def test_reviews_and_conflicts_are_listed_decided_and_undone(api, club):
    [review], [conflict] = api.get("/reviews")["items"], api.get("/conflicts", type="Member")["items"]
    pair = {name: review[name] for name in ("type", "left_record", "right_record")}
    confirmed = api.post("/reviews", verdict="confirm", **pair)["decision"]
    api.post("/reviews", 409, verdict="confirm", **pair)
    api.post(f"/conflicts/{conflict['id']}", 409, choose="10", reason="Asked")
    api.post(f"/conflicts/{conflict['id']}", choose="2", reason="Asked")
    assert api.get("/reviews")["items"] == api.get("/conflicts")["items"] == []
    club.build()
    assert (api.get("/objects/Member/web:2")["key"], api.properties("Member", "M3")["team"]) == ("M2", 2)
    assert api.post(f"/decisions/{confirmed}/undo") == {"decision": confirmed, "warning": None}


def test_the_answer_does_not_wait_for_the_webhook(club):
    with receiver() as hook:
        club.edit("ontology/uses.yaml", "{action: unvisit,", f"{{action: unvisit, notify: '{hook.url}',")
        with api_of(club, "office") as api:
            hook.ready.clear()
            assert api.act("unvisit", ["M1", 2])["notification"] == "pending"
            hook.ready.set()
            until(lambda: not club.project.outbox())
    assert [(body["effect"], body["object"], body["decided_by"]) for _, body in hook.posts] == [
        ("removes", "M1|2", "office-0")
    ]


def test_the_console_creates_links_and_removes(api):
    console = api.console
    form = console.get("/objects/Team").form("action", action="found")
    assert "Judo" in console.post("action", form, **{"key": "7", "set.title": "Judo"}).text
    console.post("action", console.get("/object/Team", key="7").form("action", action="visit"), from_key="M2")
    assert api.linked("Team", 7, "visits") == ["M2"]
    page = console.post("action", console.get("/object/Member", key="M2").form("action", action="leave"))
    assert (page.form("action"), "M2" in api.keys("Member")) == (None, False)
    console.post("undo", page.form("undo"))
    assert api.linked("Team", 7, "visits") == ["M2"]


def test_the_key_that_a_links_action_gives_names_that_link(api):
    api.act("join", "c|d", name="Cy")
    key = api.act("visit", ["c|d", 1])["key"]
    api.act("unvisit", key)
    assert api.linked("Member", "c|d", "visits") == []
