import json
from datetime import timedelta

import pytest
import time_machine
from receiver import receiver
from things import HR, declare, declare_staff, deliver

from forge_dagster import ForgeError
from forge_dagster.services import outbox
from forge_dagster.store.records import now

ACCOUNTS = """
    object: Account
    key: number
    properties:
      number: {type: text}
      owner: {type: text, required: true, markings: [personal]}
      segment: {type: enum, values: [retail, trade]}
      credit: {type: number, scale: 2, max: 1000}
      vat: {type: text}
      risky: {type: boolean, derived: credit > 500}
    rules: {trade_has_vat: segment <> 'trade' OR vat IS NOT NULL}
    identity: {keys: vat}
    ---
    {mapping: crm, object: Account, reads: crm, key: id,
     properties: {number: id, owner: owner, segment: segment, credit: credit, vat: vat}}
    ---
    {action: move, object: Account@1, when: segment = 'retail', set: {segment: "'trade'"}}
    ---
    action: raise
    object: Account@1
    parameters: {by: {type: number, scale: 2, min: 1, default: 100}}
    set: {credit: credit + $by}
    ---
    action: transfer
    object: Account@1
    parameters: {to: {type: text, required: false}}
    set: {owner: $to, credit: null}
    """
CRM = "id,owner,segment,credit,vat"


def build_accounts(scratch):
    declare(scratch, ACCOUNTS, crm=f"{CRM} a,Ada,retail,450,V1 b,Bo,retail,10,").build()


@pytest.fixture
def accounts(built, monkeypatch):
    monkeypatch.setattr("forge_dagster.pipeline.context.MAX_CHANGE_IN_SMALL_TABLE", 1000)
    monkeypatch.setattr(outbox, "AT_ONCE", (0, 0, 0))
    return built(build_accounts)


def credit(accounts, key="a", **moment):
    return accounts.value(f"SELECT credit FROM objects.Account WHERE number = '{key}'", **moment)


def notifying(accounts, webhook):
    return accounts.edit("ontology/t.yaml", "credit: null}", f"credit: null}}\nnotify: {json.dumps(webhook)}")


def test_an_edit_beats_sources_survives_a_full_build_and_can_be_undone(accounts):
    accounts.commit()
    accounts.git("config", "user.email", "eve@example.org")
    first = accounts.project.act("raise", "a", reason="Good customer")
    assert accounts.project.act("raise", "a", {"by": 5}).set == {"credit": "555.00"}
    assert credit(accounts) == 450
    edited = accounts.build()
    assert (edited["objects.Account"].mode, accounts.value("SELECT count_if(risky) FROM objects.Account")) == (
        "incremental",
        1,
    )
    deliver(accounts, crm=f"{CRM} a,Ada,retail,1,V1").build(full=True)
    assert credit(accounts) == 555
    assert credit(accounts, valid_at="2020-01-01") == 1
    stated = "SELECT value, decided_by, reason, in_force, known_to IS NULL FROM statements.Account WHERE decision"
    assert accounts.rows(f"{stated} = {first.decision}") == [
        ("550.00", "eve@example.org", "Good customer", False, True)
    ]
    assert [edit["decision"] for edit in accounts.project.trace("Account", "a", "risky").edits] == [2]
    accounts.project.undo(2)
    accounts.build()
    assert credit(accounts) == 550
    assert accounts.rows(f"{stated} = 2") == [("555.00", "eve@example.org", "", False, False)]
    assert credit(accounts, known_at=edited.report.run) == 555
    assert accounts.project.verify().ok


@pytest.mark.slow
def test_an_edit_holds_from_the_time_that_it_is_given(accounts):
    accounts.project.act("raise", "a", valid_from="2020-01-01")
    accounts.project.act("raise", "b", valid_from=now() + timedelta(days=1))
    accounts.build()
    assert [credit(accounts, valid_at=time) for time in ("2019-01-01", "2021-01-01")] == [450, 550]
    assert credit(accounts, "b") == 10
    with time_machine.travel(now() + timedelta(days=2)):
        assert accounts.build()["objects.Account"].reason == "a valid time began or ended"
        assert (
            accounts.project.catalog()
            .load_table("objects.Account")
            .scan("number = 'b'")
            .to_arrow()["credit"][0]
            .as_py()
            == 110
        )


@pytest.mark.slow
def test_an_edit_follows_a_merge_can_clear_a_value_and_keeps_no_object_alive(accounts):
    accounts.project.act("transfer", "b", {"to": "Cy"})
    deliver(accounts, crm=f"{CRM} a,Ada,retail,450,V1 b,Bo,retail,10,V1").build()
    assert accounts.rows("SELECT number, owner, credit FROM objects.Account") == [("a", "Cy", None)]
    assert accounts.project.act("move", "b").key == "a"
    deliver(accounts, crm=f"{CRM} c,Di,retail,1,").build()
    assert accounts.rows("SELECT number FROM objects.Account") == [("c",)]


@pytest.mark.slow
def test_an_action_is_checked_like_any_write(accounts):
    accounts.project.act("move", "a")
    for action, key, parameters, said in [
        ("move", "a", {}, "segment = 'retail' does not hold"),
        ("move", "b", {}, "needs the rule trade_has_vat to hold"),
        ("transfer", "a", {}, "needs a value for owner"),
        ("raise", "a", {"by": 600}, "the new credit does not fit, since this is above the maximum of 1000"),
        ("raise", "a", {"by": "1.005"}, 'cannot be "1.005": this is not a valid number with 2 decimal places'),
        ("raise", "a", {"by": 0}, "below the minimum of 1"),
        ("raise", "a", {"bye": 1}, 'Did you mean "by"'),
        ("rase", "a", {}, 'Did you mean "raise"'),
        ("raise", "zz", {}, 'There is no Account "zz"'),
    ]:
        with pytest.raises(ForgeError, match=said):
            accounts.project.act(action, key, parameters)
    assert accounts.value("SELECT count(*) FROM forge.decisions") == 1


def test_a_type_that_an_edit_no_longer_fits_does_not_build(accounts):
    accounts.project.act("raise", "a")
    accounts.edit("ontology/t.yaml", "max: 1000", "max: 500")
    assert "forge undo 1" in accounts.build(ok=False)["objects.Account"].error


@pytest.mark.slow
def test_an_edited_reference_keeps_its_cardinality_and_ends_a_conflict(scratch):
    staff = declare_staff(scratch)
    action = "{action: seat, object: Employee@1, parameters: {desk: {type: reference, to: Desk}}, set: {desk: $desk}}"
    deliver(staff.write({"ontology/a.yaml": action}), hr=f"{HR} a,1,n,t,,D1 b,2,n,t,a,D2").build()
    for desk, said in (("D9", 'there is no Desk "D9"'), ("D2", "is one to one, and Employee 2 has this desk")):
        with pytest.raises(ForgeError, match=said):
            staff.project.act("seat", 1, {"desk": desk})
    staff.project.act("seat", 1, {"desk": "D3"})
    staff.project.act("seat", 2, {"desk": "D1"})
    deliver(staff, hr=f"{HR} a,1,n,t,,D1 b,2,n,t,a,D2 c,3,n,t,,D3").build()
    assert staff.rows("FROM links.sits_at ORDER BY 1") == [(1, "D3"), (2, "D1")]
    assert staff.rows("SELECT object, [c.value FOR c IN candidates] FROM forge.conflicts") == [("D3", ["1", "3"])]
    staff.project.resolve_conflict(staff.value("SELECT id FROM forge.conflicts"), choose=3, reason="Hers")
    staff.build()
    assert staff.rows("FROM links.sits_at ORDER BY 1") == [(2, "D1"), (3, "D3")]
    assert staff.project.verify().ok


def test_a_webhook_is_told_once_with_retries_and_never_by_a_build(accounts, monkeypatch):
    with receiver() as server:
        monkeypatch.setenv("HOOK", server.url)
        monkeypatch.setenv("TOKEN", "s3cret")
        notifying(accounts, {"url_env": "HOOK", "token_env": "TOKEN"})
        server.statuses += [500, 302]
        report = accounts.project.act("transfer", "a", {"to": "Cy"}, reason="Sold")
        accounts.build(full=True)
        assert (report.notification, len(server.posts)) == ("sent", 3)
        [key] = {headers["Idempotency-Key"] for headers, _ in server.posts}
        headers, body = server.posts[0]
        assert (headers["Authorization"], body["id"], body["event"], body["reason"]) == (
            "Bearer s3cret",
            key,
            "done",
            "Sold",
        )
        assert (body["object"], body["set"], body["parameters"]) == (
            "a",
            {"owner": "***", "credit": None},
            {"to": "***"},
        )
        accounts.project.undo(report.decision)
        assert (server.posts[3][1]["event"], server.posts[3][1]["decision"]) == ("undone", report.decision)
        assert server.posts[3][1]["id"] != key
    assert accounts.rows("SELECT status, attempts FROM forge.outbox") == [("sent", 3), ("sent", 1)]
    ledger = (accounts.root / ".forge/ledger.db").read_bytes()
    assert b"s3cret" not in ledger
    assert server.url.encode() not in ledger


def test_messages_wait_in_order_until_the_receiver_is_back(accounts):
    with receiver() as server:
        notifying(accounts, {"url": server.url, "markings": ["personal"]})
        server.statuses += [503] * 3
        assert accounts.project.act("transfer", "a", {"to": "Cy"}).error == "The receiver answered 503."
        assert "An earlier message" in accounts.project.act("transfer", "a", {"to": "Di"}).error
        accounts.build(full=True)
        assert not outbox.send(accounts.project._workspace)
        assert [each["attempts"] for each in accounts.project.outbox()] == [3, 0]
        with time_machine.travel(now() + timedelta(minutes=1)):
            assert [each.status for each in outbox.send(accounts.project._workspace)] == ["sent", "sent"]
        assert [body["set"]["owner"] for _, body in server.posts] == ["Cy"] * 4 + ["Di"]
        assert not accounts.project.outbox(send=True)


def test_a_role_lists_the_messages_of_its_types_and_sends_those_of_its_actions(accounts):
    roles = """
        {role: outsider}
        ---
        {role: reader, objects: [Account@1]}
        ---
        {role: seller, objects: [Account@1], actions: [transfer]}
        """
    with receiver() as server:
        project = notifying(accounts, server.url).write({"ontology/roles.yaml": roles}).project
        server.statuses += [503] * 3
        project.act("transfer", "a", {"to": "Cy"})
        assert [len(project.outbox(role=role)) for role in ("outsider", "reader")] == [0, 1]
        assert (project.outbox(send=True, role="reader"), len(server.posts)) == ([], 3)
        assert [message["status"] for message in project.outbox(send=True, role="seller")] == ["sent"]


def test_a_branch_tells_no_webhook(accounts):
    with receiver() as server:
        notifying(accounts, server.url).commit()
        accounts.git("switch", "-qc", "trial")
        assert accounts.project.act("transfer", "a", {"to": "Cy"}).notification == "skipped"
        with pytest.raises(ForgeError, match="mainline only"):
            accounts.project.outbox(send=True)
        accounts.git("switch", "-q", "main")
        accounts.project.outbox(send=True)
    assert not server.posts


@pytest.mark.slow
def test_the_command_line_acts_and_tells_what_is_not_sent(accounts):
    notifying(accounts, {"url_env": "UNSET_HOOK"})
    assert "credit = 452.00" in accounts.forge("act", "raise", "a", "--set", "by=2").stdout
    assert "has no value" in accounts.forge("act", "raise", "a", "--set", "by", status=2).stderr
    accounts.forge("act", "move", "b", status=1)
    assert "UNSET_HOOK is not set" in accounts.forge("act", "transfer", "a", "--set", "to=Cy").stderr
    assert "pending" in accounts.forge("outbox", "--send", status=1).stdout
