import re
from concurrent.futures import ThreadPoolExecutor

import dagster as dg
import pytest
from office import serving
from receiver import receiver
from things import declare

from forge_dagster import load_definitions

DECISIONS = "SELECT kind, decided_by, reason, undone_by FROM forge.decisions ORDER BY id"
OBJECT_OF = "SELECT object FROM identity.Person WHERE record = '{}'"


@pytest.mark.slow
def test_a_decision_is_pending_at_once_and_the_sensor_builds_it(office, console):
    form = console.get("/reviews").form("pair")
    page = console.post("pair", form, verdict="confirm", reason="Same person")
    assert f"Confirmed that {form['left']} and {form['right']} are one. pending" in page.text
    assert "Pair 1 of 1" in page.text
    definitions = load_definitions(office.root)
    with dg.DagsterInstance.ephemeral() as instance:
        context = dg.build_sensor_context(instance=instance, definitions=definitions)
        [request] = definitions.resolve_sensor_def("forge_sensor").evaluate_tick(context).run_requests
    assert dg.AssetKey(["objects", "Person"]) in request.asset_selection
    office.build()
    assert "in force" in console.get("/decisions").text
    assert office.value(OBJECT_OF.format(form["right"])) == office.value(OBJECT_OF.format(form["left"]))
    assert "undo pending" in console.post("undo", console.get("/decisions").form("undo")).text
    office.build()
    assert (
        "Pair 1 of 2" in console.get("/reviews").text,
        "pending" in console.get("/decisions").source.split("<table")[1],
    ) == (True, False)


def test_two_people_do_not_overwrite_each_other(office):
    """They are on two consoles, so that only the ledger stands between them."""
    with serving(office, proxy=True) as one, serving(office, proxy=True) as other, ThreadPoolExecutor() as pool:
        people = {"confirm": one.as_user("ann", "steward"), "reject": other.as_user("bob", "steward")}
        forms = {verdict: each.get("/reviews").form("pair") for verdict, each in people.items()}
        pages = list(pool.map(lambda verdict: people[verdict].post("pair", forms[verdict], verdict=verdict), people))
    [(kind, by, _, _)] = office.rows(DECISIONS)
    [refused] = [page.text for page in pages if "Not recorded" in page.text]
    assert f"{by} decided this first. {kind.title()}ed that" in refused
    assert (kind, by) in {("confirm", "ann"), ("reject", "bob")}


def test_a_conflict_shows_both_origins_and_takes_one_choice(office, console):
    page = console.get("/conflicts")
    assert "Team T1 Sales in force Record crm:1 of crm" in page.text
    assert "Team T2 Support Record crm:1 of crm" in page.text
    refused = console.post("conflict", page.form("conflict"), choice="T9", reason="Typed with care")
    assert ("is no candidate" in refused.text, refused.form("conflict")["reason"]) == (True, "Typed with care")
    assert "No open conflicts" in console.post("conflict", page.form("conflict"), choice="T2", reason="Moved").text
    assert "decided this first" in console.post("conflict", page.form("conflict"), choice="T1", reason="No").text
    office.build()
    assert office.value("SELECT team FROM objects.Person WHERE number = 'P1'") == "T2"


@pytest.mark.slow
def test_a_merge_is_reversed_whatever_made_it(office, console):
    office.project.confirm_match("Person", "crm:2", "web:1")
    office.build()
    for key, name in (("P1", "pair"), ("P2", "undo")):
        page = console.get("/object/Person", key=key)
        assert "Reverse" in page.text
        assert "Reverse" not in console.post(name, page.form(name), reason="Two people").text
    office.build()
    assert [office.value(OBJECT_OF.format(record)) for record in ("web:3", "web:1")] == ["web:3", "web:1"]
    assert "Split crm:1 and web:3" in console.get("/object/Person", key="P1").text


def test_an_action_is_checked_and_keeps_what_was_typed(office, console):
    form = console.get("/object/Person", key="P2").form("action", action="birthday")
    page = console.post("action", {**form, "set.age": "40"}, reason="She called")
    assert (
        "birthday is not allowed with these values." in page.text,
        page.form("action", action="birthday")["set.age"],
    ) == (True, "40")
    assert "Ran birthday on P2: age = 42. in force" in console.post("action", {**form, "set.age": "42"}).text
    office.build()
    assert "ran birthday" in console.get("/trace/Person", key="P2", property="age").text


@pytest.mark.slow
def test_roles_say_who_may_decide(office, proxy):
    guest, clerk, steward = (proxy.as_user(role[0], f"staff, {role}") for role in ("guest", "clerk", "steward"))
    pair, conflict = steward.get("/reviews").form("pair"), steward.get("/conflicts").form("conflict")
    action = clerk.get("/object/Person", key="P2").form("action") | {"set.age": "50"}
    assert (action["action"], guest.get("/reviews").form("pair")) == ("birthday", None)
    steward.post("pair", pair, verdict="reject")
    for client in (guest, clerk):
        key = {"form_key": client.get("/conflicts").form("conflict")["form_key"]}
        client.post("pair", pair | key, 403, verdict="confirm")
        client.post("undo", key, 403, decision="1")
        client.post("action", action | key, 403, action="RENAME")
        client.post("conflict", conflict | key, 200 if client is clerk else 403, choice="T2", reason="Moved")
        client.post("action", action | key, 200 if client is clerk else 403)
    assert [row[:2] for row in office.rows(DECISIONS)] == [("reject", "s"), ("conflict", "c"), ("action", "c")]
    assert "may not read objects.Team" in guest.get("/object/Team", 403, key="T1").text
    guest.get("/trace/Team", 403, key="T1", property="title")
    guest.get("/links/staff", 403, key="T1", type="Person")


def test_nobody_looks_up_or_decides_by_a_marked_key(office):
    office.edit("ontology/office.yaml", "number: {type: text}", "number: {type: text, markings: [secret]}").build()
    with serving(office, "steward") as client:
        assert "may not see the keys" in client.get("/object/Person", 403, key="P22").text
        for path in ("/reviews", "/conflicts", "/objects/Person", "/rejects", "/object/Team?key=T1"):
            page = client.get(path)
            assert (page.form("pair"), [key for key in ("P1", "P2", "P3") if key in page.text]) == (None, []), path


def test_a_role_names_only_actions_on_its_own_types(office):
    office.edit("ontology/office.yaml", "objects: [Person@1]}", "objects: [Team@1], actions: [birthdy, rename]}")
    first, second = office.errors()
    assert ('Did you mean "birthday"?' in first, "which guest may not read" in second) == (True, True)


def test_a_form_does_not_follow_git_to_another_branch(office, console):
    office.commit()
    form = console.get("/reviews").form("pair")
    office.switch("trial", new=True)
    assert "another branch now" in console.post("pair", form, verdict="confirm").text
    assert "pending" in console.post("pair", console.get("/reviews").form("pair"), verdict="confirm").text
    assert (len(office.rows(DECISIONS)), office.main.rows(DECISIONS)) == (1, [])


def test_a_failing_action_tells_a_role_no_value_that_reports_may_show(office):
    office.edit("forge.yaml", "name: office", "name: office\nunmasked_in_reports: [personal]")
    office.edit("ontology/office.yaml", "when: $age > age", "when: 'name::INT > $age'").build()
    with serving(office, "clerk") as client:
        text = client.post("action", client.get("/object/Person", key="P2").form("action") | {"set.age": "1"}).text
    assert ("Its SQL fails" in text, "Quux" in text) == (True, False)


@pytest.mark.slow
def test_a_role_and_an_action_of_the_version_before_a_new_key(scratch):
    first = """
        {object: P, key: id, properties: {id: {type: integer}, v: {type: text}}}
        ---
        {mapping: s, object: P, reads: s, key: id, properties: {id: id, v: v}}
        ---
        {action: tick, object: P@1, set: {v: "'ticked'"}}
        ---
        {role: old, objects: [P@1], actions: [tick]}
        """
    declare(scratch, first, s="id,v 1,a 2,b").build()
    second = first.replace(
        "key: id, properties: {id: {type: integer}", "key: n, properties: {n: {type: integer}, w: {type: text}"
    )
    second = second.replace("{id: id, v: v}", "{n: {sql: 'id::INT + 1'}, v: v, w: {sql: \"'newer'\"}}")
    migration = "---\n        {migration: P, to: 2, forward: {n: id + 1}, backward: {id: n - 1}}"
    declare(scratch, second + migration, s="id,v 1,a 2,b").build()
    with serving(scratch, "old") as client:
        page = client.get("/object/P", key="2")
        assert "newer" not in page.text + client.get("/trace/P", key="2", property="w").text.split("Raw row")[0]
        client.post("action", page.form("action"))
    scratch.build()
    assert scratch.rows("SELECT n, v FROM objects.P ORDER BY n") == [(2, "ticked"), (3, "b")]


@pytest.mark.slow
def test_the_second_steward_keeps_the_pair_and_the_reason_and_can_take_over(office, proxy):
    ann, bob = proxy.as_user("ann", "steward"), proxy.as_user("bob", "steward")
    form = bob.get("/reviews").form("pair")
    ann.post("pair", ann.get("/reviews").form("pair"), verdict="confirm", reason="Same street")
    page = bob.post("pair", form, verdict="reject", reason="Twins")
    assert re.search(r"ann decided this first. Confirmed .* Quuxley Berg .* Same street Your reason: Twins", page.text)
    assert ("been settled" in page.text, form["left"] in page.text.split("Is this the same")[1]) == (True, True)
    assert page.form("pair") is None

    again = bob.post("undo", page.form("undo")).form("pair")
    assert (again["left"], again["right"], again["reason"]) == (form["left"], form["right"], "Twins")
    bob.post("pair", again, verdict="reject")
    assert office.rows(DECISIONS) == [("confirm", "ann", "Same street", "bob"), ("reject", "bob", "Twins", None)]


@pytest.mark.slow
def test_a_conflict_that_another_has_decided_is_named_and_one_that_reopens_shows_that(office, console):
    form = console.get("/conflicts").form("conflict")
    console.post("conflict", form, choice="T2", reason="Moved")
    text = console.post("conflict", form, choice="T1", reason="Stayed").text
    assert ("Person P1 Zorba Adler · Team T2 Support" in text, "Your reason: Stayed" in text) == (True, True)
    assert form["conflict"] not in text
    office.build()
    office.edit("teams.csv", "T2,Support", "T2,Support\nT3,Legal")
    office.edit("crm.csv", "2,P2,", "1,P1,Zorba Adler,Bonn,hush1@x.org,T3,30\n2,P2,").build()
    assert re.search("Decided before, in decision 1: Chose T2 .* Moved", console.get("/conflicts").text)
    assert "reopened" in console.get("/decisions").text


@pytest.mark.slow
def test_after_a_split_each_page_has_its_own_merges_and_leads_to_the_other_part(office, console):
    office.project.confirm_match("Person", "crm:2", "web:1")
    office.project.confirm_match("Person", "web:1", "web:2")
    office.build()
    office.project.act("birthday", "P2", {"age": 42})
    office.project.undo(1)
    office.build()
    kept, split_off = (console.get("/object/Person", key=key) for key in ("P2", "web:1"))
    assert (kept.form("undo", decision="2"), kept.form("pair"), "Reverse" in kept.text) == (None, None, False)
    assert ("Reverse" in split_off.text, split_off.form("undo")["decision"]) == (True, "2")
    assert "The other part is now web:1" in kept.text
    assert "The other part is now P2 Quuxley Berg" in split_off.text
    for page in (kept, split_off):
        assert "stays with P2 : Ran birthday on P2: age = 42" in page.text


@pytest.mark.slow
def test_decisions_have_names_and_the_reasons_for_undoing_and_are_searched(office, console):
    office.project.confirm_match("Person", "crm:2", "web:1", reason="Müller checked")
    office.project.act("birthday", "P3", {"age": 53})
    console.post("undo", console.get("/decisions").form("undo", decision="2"), reason="Wrong person")
    page = console.get("/decisions")
    assert re.search("Person P3 Zorbanne Cole .* Undone by .*: Wrong person", page.text)
    assert "/object/Person?key=P2" in page.links
    for words, found in [("mueller", "Confirmed"), ("quuxley berg", "Confirmed"), ("wrong", "Ran"), ("cole", "Ran")]:
        assert re.findall("Confirmed|Ran", console.get("/decisions", q=words).text) == [found]
    with serving(office, "clerk") as clerk:
        assert all("Nothing found" in clerk.get("/decisions", q=words).text for words in ("quuxley", "wrong", "***"))


@pytest.mark.slow
def test_an_edit_is_in_force_only_while_it_holds_and_its_webhook_has_heard(office, console, monkeypatch):
    monkeypatch.setattr("forge_dagster.services.outbox.AT_ONCE", (0,))
    action = "{action: move, object: Person@1, parameters: {to: text}, set: {town: $to}, notify: {url_env: HOOK}}"
    office.write({"ontology/move.yaml": action})
    for age, valid_from in [(42, None), (43, None), (44, "2999-01-01")]:
        office.project.act("birthday", "P2", {"age": age}, valid_from=valid_from)
    with receiver() as hook:
        monkeypatch.setenv("HOOK", hook.url)
        hook.statuses = [500]
        form = console.get("/object/Person", key="P3").form("action", action="move")
        assert "The receiver has not been told" in console.post("action", form, **{"set.to": "Wien"}).text
    office.build()
    states = re.findall(r'<span class="tag[^>]*>([^<]+)', console.get("/decisions").source)
    assert states == ["webhook failed", "edit applied", "begins 2999-01-01", "in force", "replaced"]


def test_an_action_words_its_own_refusal(office, console):
    office.edit("ontology/office.yaml", "when: $age > age,", "when: $age > age, otherwise: Nobody gets younger.,")
    form = console.get("/object/Person", key="P2").form("action", action="birthday")
    text = console.post("action", {**form, "set.age": "40"}).text
    assert ("Nobody gets younger." in text, "$age" in text) == (True, False)


def test_the_queue_has_two_orders_and_a_page_on_how_well_matching_does(office, console):
    assert "No answers to compare with" in console.get("/quality/Person").text
    assert "Pair 1 of 2" in console.get("/reviews", order="teaching").text
    office.project.confirm_match("Person", "crm:2", "web:1")
    page = console.get("/quality/Person")
    assert re.search(r"10% (best F1 )?100% 100% 100% 1 0 0 .* 99.9% in use . 0% .* 0 0 1", page.text)
    assert page.source.count("<polyline") == 3
    with serving(office, "guest") as guest:
        assert "/quality/Person" not in guest.get("/reviews").links
        guest.get("/quality/Person", 403)


def test_a_pair_that_cannot_be_confirmed_says_why_beforehand(office, console, monkeypatch):
    # The queue leaves out the pairs that decisions settle, so this one has to be kept in it.
    monkeypatch.setattr("forge_dagster.console.context.open_reviews_sql", lambda at: at.table_sql("forge.reviews"))
    form = console.get("/reviews").form("pair")
    office.project.reject_match("Person", form["left"], form["right"])
    page = console.get("/reviews")
    assert re.search("This pair cannot be confirmed. .* rejected in decision 1", page.text)
    assert re.findall(r'value="(\w+)"[^>]* disabled', page.source) == ["confirm"]
