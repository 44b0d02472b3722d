import json
import os

import pytest
from club import api_of
from parts import change, declare_parts, in_grams, migrate
from things import declare


def test_the_document_has_what_the_token_may_use(reader):
    document, guests = reader.get("/openapi.json"), reader.in_role("guest").get("/openapi.json")
    member = document["components"]["schemas"]["Member_v1"]
    assert member["description"] == "Somebody who has joined."
    assert member["properties"]["credit"] == {
        "anyOf": [{"type": "string", "format": "decimal"}, {"type": "null"}],
        "description": "In EUR.",
    }
    assert member["properties"]["town"]["description"] == "Where they live."
    wanted = {"/objects/Member@1/{key}/links/visits", "/actions/visit", "/queries/in_town", "/queries/titles"}
    assert (wanted & document["paths"].keys(), wanted & guests["paths"].keys()) == (wanted, {"/queries/titles"})
    assert "email" not in json.dumps(reader.in_role("analyst").get("/openapi.json")["components"])
    names = [operation["operationId"] for path in document["paths"].values() for operation in path.values()]
    assert len(names) == len(set(names))


def test_a_server_follows_a_release_and_an_old_version_keeps_its_answers(scratch):
    declare_parts(scratch).write({"ontology/role.yaml": "{role: app, objects: [Part@1], actions: [weigh]}"}).release()
    with api_of(scratch, "app") as api:
        before = api.get("/objects/Part@1/1")
        change(in_grams(scratch), "key: number\n", "key: number\ndescription: In grams.\n")
        scratch.edit("ontology/role.yaml", "Part@1", "Part@2").commit()
        assert "Part_v2" not in api.get("/openapi.json")["components"]["schemas"]
        scratch.release()
        assert api.get("/openapi.json")["components"]["schemas"]["Part_v2"]["description"] == "In grams."
        assert (api.get("/objects/Part@1/1"), api.properties("Part", 1)["weight"]) == (before, 3000)
        assert api.act("weigh", 1, kg=4)["set"] == {"weight": 4}
        assert (
            api.keys("Part@1", where={"weight": {"eq": 4}}) == api.keys("Part", where={"weight": {"eq": 4000}}) == ["1"]
        )


REKEYED = """
    {object: Team, key: id, properties: {id: {type: integer}, title: {type: text}}}
    ---
    {mapping: teams, object: Team@1, reads: teams, key: id, properties: {id: id, title: title}}
    ---
    {link: rivals, between: [Team, Team], cardinality: many_to_many}
    ---
    {mapping: rivals, link: rivals, reads: teams, key: id,
     properties: {from_key: {sql: id, keyed_by: teams}, to_key: {sql: rival, keyed_by: teams}}}
    ---
    {role: app, objects: [Team@1]}
    """


def test_an_old_version_keeps_its_keys_after_a_migration_has_changed_them(scratch):
    declare(scratch, REKEYED, teams="id,title,rival 1,Rowing,2 2,Chess,2").build()
    paths = ["/objects/Team/1", "/objects/Team/1/links/rivals", "/objects/Team/2/links/rivals?direction=from"]
    with api_of(scratch, "app") as api:
        before, cursor = [api.get(path) for path in paths], api.get("/changes/Team")["cursor"]
        change(scratch, "key: id, properties: {id: {type: integer}", "key: code, properties: {code: {type: integer}")
        ends = "{{from_key: from_key {0} 100, to_key: to_key {0} 100}}".format
        migrate(
            scratch,
            "{migration: Team, to: 2, forward: {code: id + 100}, backward: {id: code - 100}}",
            f"{{migration: rivals, to: 2, forward: {ends('+')}, backward: {ends('-')}}}",
        ).build()
        assert scratch.rows("SELECT code FROM objects.Team ORDER BY 1") == [(101,), (102,)]
        assert [api.get(path) for path in paths] == before
        assert api.get("/changes/Team", since=cursor)["items"] == []
        assert api.get("/objects/Team/1/trace/title")["value"] == "Rowing"
        api.get("/objects/Team/101", 404)


@pytest.mark.slow
@pytest.mark.parametrize("role", ["office", "analyst"])
def test_requests_generated_from_the_document_get_answers_that_fit_it(club, role):
    club.write({"schemathesis.toml": '[parameters]\n"path.key" = "M1"\n' if role == "analyst" else ""})
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with api_of(club, role) as api:
        done = club.shell(
            *("schemathesis", "run", f"{api.url}/openapi.json", "--checks", checks, "--exclude-path-regex", "@"),
            *("--header", f"Authorization: {api.session.headers['Authorization']}"),
            *("--phases", "fuzzing", "--max-examples", os.environ.get("EXAMPLES", "15"), "--seed", "1", "--no-color"),
            env={"NO_PROXY": "127.0.0.1"},
        )
    assert "Failures" not in done.stdout
