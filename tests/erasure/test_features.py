"""Erasure together with versions, sets, views, matching, webhooks and the store of an earlier release."""

import tarfile

import pytest
from keep_store import KEPT
from people import crowd, declare_people, groups
from planted import TWO_PEOPLE, holders
from receiver import receiver


def left(scratch, *values):
    return holders(scratch.root / ".forge", *values)


@pytest.mark.slow
def test_the_store_of_the_first_release_with_its_old_ledger_and_branch(scratch):
    with tarfile.open(KEPT / "1c22f2b.tar.xz") as files:
        files.extractall(scratch.root, filter="data")
    [warning] = scratch.project.erase("Person", "P3", dry_run=True).warnings
    assert warning.startswith("1 other object of the review queue may be the same")
    scratch.project.confirm_match("Person", "crm:3", "web:2")
    scratch.build()
    scratch.project.erase("Person", "P3", reason="Request")
    assert left(scratch, "Cy Cole", "cy@x.org") == []
    scratch.build(full=True)
    assert scratch.value("SELECT count(*) FROM objects.Person WHERE number IN ('P1', 'P2', 'P3')") == 2
    scratch.forge("verify")


def test_an_earlier_version_with_another_key(scratch):
    scratch.source("path: data/*.csv, key: [id]", TWO_PEOPLE).build()
    scratch.project.check()
    scratch.forge("act", "rename", "1", "--set", "name=Wobblecombe")
    scratch.build()
    migration = """{migration: Person, to: 2, forward: {code: "'P' || id"}, backward: {id: "substr(code, 2)"}}"""
    scratch.edit("ontology/person.yaml", "key: id, properties: {id: {type", "key: code, properties: {code: {type")
    scratch.edit("ontology/person.yaml", "{id: id,", """{code: {sql: "'P' || id"},""")
    scratch.write({"ontology/migration.yaml": migration}).build()
    scratch.project.erase("Person", "P1", reason="Request")
    assert left(scratch, "Quillfeather", "Wobblecombe") == []
    assert scratch.rows('FROM objects."Person@1"') == [("2", "VOSS")]
    scratch.forge("verify")


def test_a_view_a_set_and_a_webhook(scratch):
    with receiver() as server:
        files = {
            "data/1.csv": "id,email\n1,zq@example.org\n2,bv@example.org\n",
            "transforms/clean.sql": "SELECT id, lower(email) AS email FROM s",
            "transforms/clean.yaml": "view: true\n",
            "transforms/stored.sql": "FROM clean",
            "ontology/person.yaml": f"""
                {{object: Person, key: id, properties: {{id: {{type: text}}, emails: {{type: text, many: true}}}}}}
                ---
                {{mapping: crm, object: Person, reads: stored, key: id, properties: {{id: id, emails: email}}}}
                ---
                action: add
                object: Person@1
                parameters: {{email: text}}
                set: {{emails: "list_append(emails, $email)"}}
                notify: {server.url}
                """,
        }
        scratch.source("path: data/*.csv, key: [id]", files).build()
        for key, email in (("1", "zora@example.org"), ("2", "ben@example.org")):
            scratch.forge("act", "add", key, "--set", f"email={email}")
    scratch.build()
    scratch.project.erase("Person", "1", reason="Request")
    assert left(scratch, "zq@example.org", "zora@example.org") == []
    assert scratch.rows("FROM clean") == [("2", "bv@example.org")]
    assert scratch.rows("FROM objects.Person") == [("2", ["ben@example.org", "bv@example.org"])]
    assert scratch.value("SELECT count(*) FROM forge.outbox") == 1
    scratch.forge("verify")


@pytest.mark.slow
def test_a_trained_model_forgets_a_rare_name_and_the_others_stay_merged(scratch):
    twice = [f"{id_},Zoraida,Quillfeather,1961-02-03,Xylophonweg~4" for id_ in ("z", "zb")]
    declare_people(scratch, [*crowd(600), *twice])
    scratch.build()
    before = groups(scratch, "Person")
    [key] = [key for key, records in before.items() if records == "z zb"]
    scratch.project.erase("Person", key, reason="Request")
    assert left(scratch, "Zoraida", "Quillfeather", "Xylophon") == []
    del before[key]
    assert groups(scratch, "Person") == before
    scratch.forge("verify")
