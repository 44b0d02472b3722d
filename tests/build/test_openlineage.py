import json

import pytest
from projects import ORDERS
from receiver import receiver


def configure(shop, transport):
    return shop.write({"openlineage.yml": json.dumps({"transport": transport})})


def test_each_dataset_starts_and_completes_or_fails_with_its_facets(shop):
    shop.write({"transforms/people.yaml": "markings: {town: [place]}"})
    with receiver() as server:
        assert not configure(shop, {"type": "http", "url": server.url}).build().report.warnings
        shop.build()
        events = [event for _, event in server.posts]
        server.posts.clear()
        shop.write({"data/orders/2.csv": ORDERS + "4,1,-1.00,paid\n"}).build(ok=False)
    for name in ("orders", "people", "sales", "towns"):
        own = [event for event in events if event["job"]["name"] == name]
        assert [event["eventType"] for event in own] == ["START", "COMPLETE"]
        assert len({event["run"]["runId"] for event in own}) == 1
    towns, [output] = events[-1], events[-1]["outputs"]
    facets = output["facets"]
    assert (output["namespace"], output["name"]) == ("shop", "datasets.towns")
    assert [field["name"] for field in facets["schema"]["fields"]] == ["town", "total"]
    [amount] = facets["columnLineage"]["fields"]["total"]["inputFields"]
    assert (amount["name"], amount["field"], amount["transformations"][0]["type"]) == (
        "datasets.sales",
        "amount",
        "DIRECT",
    )
    deciding = {(each["field"], each["transformations"][0]["subtype"]) for each in facets["columnLineage"]["dataset"]}
    assert deciding == {("town", "GROUP_BY"), ("id", "JOIN"), ("customer", "JOIN")}
    assert [(tag["key"], tag["field"]) for tag in facets["tags"]["tags"]] == [("place", "town")]
    assert facets["dataQualityMetrics"]["rowCount"] == 2
    assert "GROUP BY town" in towns["job"]["facets"]["sourceCode"]["sourceCode"]
    [sales] = next(e["outputs"] for e in events if (e["job"]["name"], e["eventType"]) == ("sales", "COMPLETE"))
    assert towns["inputs"][0]["facets"]["version"] == sales["facets"]["version"]
    [failed] = [event for _, event in server.posts if event["eventType"] == "FAIL"]
    assertions = failed["outputs"][0]["facets"]["dataQualityAssertions"]["assertions"]
    assert {each["assertion"]: each["success"] for each in assertions} == {"key": True, "range_amount": False}
    assert "range_amount" in failed["run"]["facets"]["errorMessage"]["message"]


@pytest.mark.parametrize("fault", ["refuses", "hangs", "is misconfigured"])
def test_a_receiver_at_fault_fails_no_build(shop, monkeypatch, fault):
    monkeypatch.setattr("forge_dagster.build.openlineage.SEND_TIMEOUT_SECONDS", 0.5)
    with receiver() as server:
        if fault == "refuses":
            server.statuses.append(400)
        elif fault == "hangs":
            server.ready.clear()
        configure(shop, {"type": "htp" if fault == "is misconfigured" else "http", "url": server.url})
        [warning] = shop.build("people").report.warnings
    assert warning.startswith("Not all OpenLineage events were sent")


def test_descriptions_and_tags_are_sent(shop):
    shop.write({"transforms/people.yaml": "tags: [crm]\ndescriptions: {Town: Where they live.}"})
    with receiver() as server:
        configure(shop, {"type": "http", "url": server.url}).build("people")
    facets = server.posts[-1][1]["outputs"][0]["facets"]
    assert [field.get("description") for field in facets["schema"]["fields"]] == [None, None, "Where they live."]
    assert [tag["key"] for tag in facets["tags"]["tags"]] == ["crm"]


def test_the_clients_variables_configure_it_too(shop, monkeypatch):
    with receiver() as server:
        monkeypatch.setenv("OPENLINEAGE_URL", server.url)
        monkeypatch.setenv("OPENLINEAGE_NAMESPACE", "prod")
        shop.build("people")
        monkeypatch.setenv("OPENLINEAGE_DISABLED", "true")
        shop.build("orders")
    assert [event["job"]["namespace"] for _, event in server.posts] == ["prod", "prod"]


def test_only_builds_that_reach_production_send_events(shop):
    with receiver() as server:
        configure(shop, {"type": "http", "url": server.url}).release()
        assert sorted(event["eventType"] for _, event in server.posts) == ["COMPLETE"] * 4 + ["START"] * 4
        server.posts.clear()
        shop.edit("transforms/sales.sql", "amount\n", "-amount AS amount\n").commit()
        assert not shop.project.release().ok
        shop.switch("trial", new=True).build(ok=False)
    assert not server.posts
