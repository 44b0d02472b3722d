"""A role may do the same, and is told the same, in Python, on the command line and in the console."""

import json
import os
from contextlib import ExitStack

import pytest
from forked import run_forge
from office import OFFICE, SECRETS, build_office, serving

from forge_dagster import ErrorCode, ForgeError

PAIR = ("crm:2", "web:1")
DECISIONS = "SELECT kind, undone_by IS NOT NULL FROM forge.decisions ORDER BY id"
#: With this key, the names of records are marked.
WEB_BY_NAME = "mapping: web, object: Person, reads: signups, key: name,"


def leaks(value):
    return [secret for secret in SECRETS if secret in str(value).lower()]


def refusal(call, *arguments, **options):
    with pytest.raises(ForgeError) as raised:
        call(*arguments, **options)
    return raised.value


class Python:
    """Each interface has these four decisions. They return the text of a refusal, or None."""

    def __init__(self, office, role):
        self.project, self.role = office.project, role

    def _call(self, method, *arguments, **options):
        try:
            method(*arguments, role=self.role, **options)
        except ForgeError as error:
            return str(error)
        return None

    def confirm(self):
        return self._call(self.project.confirm_match, "Person", *PAIR)

    def resolve(self, conflict):
        return self._call(self.project.resolve_conflict, conflict, choose="T2", reason="Moved")

    def rename(self):
        return self._call(self.project.act, "rename", "P2", {"to": "Bo"})

    def undo(self, decision):
        return self._call(self.project.undo, decision)


class CommandLine:
    def __init__(self, office, role):
        self.office, self.role = office, role

    def _run(self, *arguments):
        done = run_forge([*arguments, "--role", self.role], self.office.root, dict(os.environ))
        return done.stderr if done.returncode else None

    def confirm(self):
        return self._run("match", "confirm", "Person", *PAIR)

    def resolve(self, conflict):
        return self._run("conflict", "resolve", conflict, "--choose", "T2", "--reason", "Moved")

    def rename(self):
        return self._run("act", "rename", "P2", "--set", "to=Bo")

    def undo(self, decision):
        return self._run("undo", str(decision))


class Console:
    """Posts the forms directly, whether or not the pages offer them."""

    def __init__(self, client):
        self.client = client
        self.form_key = client.get("/conflicts").form("conflict")["form_key"]

    def _post(self, name, **fields):
        url = f"{self.client.url}/decide/{name}"
        answer = self.client.session.post(url, {"form_key": self.form_key, **fields}, allow_redirects=False)
        return None if answer.status_code == 303 else answer.text

    def confirm(self):
        return self._post("pair", type="Person", left=PAIR[0], right=PAIR[1], verdict="confirm")

    def resolve(self, conflict):
        return self._post("conflict", conflict=conflict, choice="T2", reason="Moved")

    def rename(self):
        return self._post("action", action="rename", key="P2", **{"set.to": "Bo"})

    def undo(self, decision):
        return self._post("undo", decision=decision)


@pytest.mark.slow
@pytest.mark.parametrize("interface", [Python, CommandLine, Console])
def test_every_interface_allows_a_role_the_same_decisions(built, interface):
    office = built(build_office)
    conflict = office.value("SELECT id FROM forge.conflicts")
    office.project.reject_match("Person", "crm:3", "web:2")
    with ExitStack() as stack:
        if interface is Console:
            clerk = Console(stack.enter_context(serving(office, "clerk")))
        else:
            clerk = interface(office, "clerk")
        assert "The role clerk may not decide the matches of objects.Person." in clerk.confirm()
        assert "The role clerk may not run rename." in clerk.rename()
        assert "The role clerk may not undo this decision." in clerk.undo(1)
        assert (clerk.resolve(conflict), clerk.undo(2)) == (None, None)
    assert office.rows(DECISIONS) == [("reject", False), ("conflict", True)]


@pytest.mark.slow
def test_every_interface_shows_a_role_the_same_object(built_once):
    office = built_once(build_office)
    report = office.project.show("Person", "P1", role="guest")
    printed = json.loads(office.forge("show", "Person", "P1", "--role", "guest", "--json").stdout)
    assert printed["properties"] == report.properties
    assert [row["property"] for row in report.properties if row["value"] == "***"] == ["name", "email"]
    with serving(office, "guest") as client:
        page = client.get("/object/Person", key="P1")
        assert "name masked email masked town Bonn" in page.text
        refused = [client.get("/object/Team", 403, key="T1").text]
    refused.append(office.forge("show", "Team", "T1", "--role", "guest", status=2).stderr)
    refused.append(str(refusal(office.project.show, "Team", "T1", role="guest")))
    assert all("The role guest may not read objects.Team." in text for text in refused)
    assert not leaks([report, printed, page.source])


def test_no_role_withdraws_a_delivery_or_trains_a_model(built_once):
    project = built_once(build_office).project
    for error in (
        refusal(project.withdraw, "crm", "no such file.csv", role="steward"),
        refusal(project.train_match, "Person", role="steward"),
    ):
        assert (error.code, error.problems[0].fields) == (ErrorCode.ACCESS_DENIED, {"role": "steward"})


def test_an_explanation_hides_masked_values_and_what_they_weigh(built):
    office = built(build_office)
    project = office.project
    project.confirm_match("Person", "crm:1", "web:3", reason="Zorba said so")
    whole, masked = (project.explain_match("Person", "crm:1", "web:3", role=role) for role in ("steward", "guest"))
    assert whole == project.explain_match("Person", "crm:1", "web:3")
    assert (whole.shared, masked.shared) == (["key email hush1@x.org"], ["key email ***"])
    assert (masked.weight, masked.probability, masked.blocked) == (None, None, None)
    assert [row["property"] for row in masked.evidence if row["weight"] is not None] == ["town"]
    printed = office.forge("match", "explain", "Person", "crm:1", "web:3", "--role", "guest").stdout
    assert "Bonn" in printed
    assert not leaks([masked, printed])


def test_a_refusal_is_the_same_whether_or_not_the_hidden_thing_exists(scratch):
    office = scratch.write(OFFICE)
    office.edit("ontology/office.yaml", "to: Team}", "to: Team, markings: [secret]}")
    office.edit("ontology/office.yaml", "mapping: web, object: Person, reads: signups, key: id,", WEB_BY_NAME).build()
    project = office.project
    conflict = office.value("SELECT id FROM forge.conflicts")

    def resolving(name):
        return str(refusal(project.resolve_conflict, name, choose="T9", reason="Why", role="clerk")).replace(name, "ID")

    while_open = resolving(conflict)
    decision = project.resolve_conflict(conflict, choose="T2", reason="Moved")
    assert while_open == resolving(conflict) == resolving("c00000000000")
    assert "T2" not in while_open
    assert len({str(refusal(project.undo, number, role="clerk")) for number in (decision, 99)}) == 1

    explanations = [
        refusal(project.explain_match, "Person", "crm:1", other, role="clerk") for other in ("crm:2", "web")
    ]
    assert {(error.code, str(error)) for error in explanations} == {(ErrorCode.ACCESS_DENIED, str(explanations[0]))}
