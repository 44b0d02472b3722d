import pytest
from club import CLUB


def matches(client, status=200, **properties):
    return client.post("/match/Member", status, properties=properties)


def test_a_match_gives_the_score_that_a_build_would_give_and_stores_nothing(api, club):
    before = sorted(club.root.rglob("*.parquet"))
    [found] = matches(api, name="Zorbane Cole", town="Ulm")["items"]
    assert (found["key"], sorted(club.root.rglob("*.parquet"))) == ("M3", before)
    assert [(item["property"], item["given"], item["found"]) for item in found["evidence"]] == [
        ("name", "Zorbane Cole", "Zorbanne Cole"),
        ("town", "Ulm", "Ulm"),
    ]
    club.write({"web.csv": CLUB["web.csv"] + "3,Zorbane Cole,,Ulm\n"}).build()
    built = club.project.explain_match("Member", "crm:3", "web:3")
    assert found["probability"] == pytest.approx(built.probability)
    assert found["is_match"] == (built.objects == ["M3", "M3"])


@pytest.mark.parametrize(("name", "value"), [("email", " hush1@x.org"), ("number", "web:1")])
def test_an_identifier_is_enough(reader, name, value):
    [found] = matches(reader, **{name: value})["items"]
    assert (found["key"], found["probability"], found["is_match"], found["shared"]) == ("M1", 1, True, [name])


def test_it_knows_what_actions_have_created_and_removed(api):
    assert matches(api, name="Nova Ostrom", email="n@x.org")["items"] == []
    key = api.act("join", name="Nova Ostrom", email="n@x.org")["key"]
    for properties in ({"name": "Nova Ostrom"}, {"email": "n@x.org"}):
        assert [item["key"] for item in matches(api, **properties)["items"]] == [key]
    api.act("leave", key)
    assert matches(api, name="Nova Ostrom", email="n@x.org")["items"] == []


def test_refusals(reader):
    assert "Give one of number, " in matches(reader, 422, credit=1)["detail"]
    assert "joined cannot be" in matches(reader, 422, name="N", joined="soon")["detail"]
    assert "has no identity" in reader.post("/match/Team", 422, properties={"id": 1})["detail"]
    matches(reader.in_role("analyst"), 403, email="hush1@x.org")
