"""The change feed, and that a live read gives what the next build stores."""

import os
import random

import pytest
from club import CLUB, Replica, api_of, path_of


@pytest.mark.slow
def test_the_feed_tells_what_became_of_each_object(api, club):
    replica = Replica(api, "Member", limit=2)
    assert set(replica.catch_up().values()) == {"added"}
    assert replica.catch_up() == {}
    api.act("leave", "M1")
    api.act("move", "M3", town="Ulm")
    assert replica.catch_up() == {"M1": "removed"}

    club.write({"web.csv": CLUB["web.csv"].replace("Berg,,", "Berg,hush2@x.org,")}).build()
    assert api.get("/changes/Member", since=replica.cursor)["items"] == [
        {"key": "web:2", "change": "merged", "into": "M2"}
    ]
    replica.catch_up()
    club.write({"web.csv": CLUB["web.csv"]}).edit("crm.csv", "0.10", "0.20").build()
    assert replica.catch_up() == {"web:2": "added", "M2": "changed"}
    assert replica.objects == api.objects("Member")


def test_a_role_that_sees_more_gets_every_object_again(api, club):
    replica = Replica(api.in_role("analyst"), "Member")
    replica.catch_up()
    club.edit("ontology/uses.yaml", "role: analyst,", "role: analyst, markings: [personal],")
    api.console.get("/")
    assert set(replica.catch_up().values()) == {"changed"}
    assert replica.objects == api.objects("Member")


def test_a_cursor_serves_only_its_type_and_its_store(api, club, reader):
    api.act("leave", "M1")
    cursor = api.get("/changes/Member")["cursor"]
    reader.get("/changes/Member", 422, since=cursor)
    api.get("/changes/Team", 422, since=cursor)
    api.get("/changes/Member", 422, since=cursor[:-5])
    with api_of(club, "office") as restarted:
        assert restarted.get("/changes/Member", since=cursor)["items"] == []


ONTOLOGY = """
    object: P
    key: id
    properties:
      id: {type: text}
      email: {type: text}
      size: {type: number, unit: kg, min: 0}
      is_big: {type: boolean, derived: size > 5}
    rules: {not_thirteen: email <> '13'}
    identity: {keys: [email]}
    ---
    {mapping: a, object: P@1, reads: a, key: n, properties: {id: id, email: email, size: size}}
    ---
    {mapping: b, object: P@1, reads: b, key: n, properties: {email: email, size: size}}
    ---
    {link: knows, between: [P, P], cardinality: many_to_many}
    ---
    {action: grow, object: P@1, parameters: {by: number}, set: {size: 'coalesce(size, 0) + $by'}}
    ---
    {action: add, object: P@1, creates: true, parameters: {email: text}, set: {email: $email, size: 1}}
    ---
    {action: drop, object: P@1, removes: true}
    ---
    {action: meet, link: knows, creates: true}
    ---
    {action: part, link: knows, removes: true}
    ---
    {role: app, objects: [P@1], actions: [grow, add, drop, meet, part]}
    """
SOURCES = "name: t\nsources:\n  a: {path: a/*.csv, mode: snapshot}\n  b: {path: b/*.csv, mode: snapshot}\n"
IN_GRAMS = "{migration: P, to: 2, forward: {size: size * 1000}, backward: {size: size / 1000}}"


class History:
    """Does random things to a released project."""

    def __init__(self, scratch, seed):
        self.scratch, self.random, self.files = scratch, random.Random(seed), 0
        self.is_migrated, self.decisions = False, []
        scratch.write({"forge.yaml": SOURCES, "ontology/p.yaml": ONTOLOGY, ".gitignore": "a\nb\n.forge\n"})
        self.write_delivery("a")
        self.write_delivery("b")
        scratch.release()

    def write_delivery(self, source):
        self.files += 1
        pick = self.random.choice
        rows = [
            f"{n},K{n},{pick(['x', 'y', 'z', '13', n, n])},{pick([1, 1, 9])}\n" for n in self.random.sample(range(5), 3)
        ]
        self.scratch.write({f"{source}/{self.files:03}.csv": "n,id,email,size\n" + "".join(rows) + "9,K9,w,1\n"})

    def deliver(self, api):
        self.write_delivery(self.random.choice("ab"))
        self.scratch.build()

    def act(self, api):
        one, other = self.random.choices([*api.objects("P"), "K0"], k=2)
        action, key, parameters = self.random.choice(
            [
                ("grow", one, {"by": self.random.choice([-1, 7])}),
                ("add", None, {"email": f"new{len(self.decisions)}"}),
                ("drop", one, {}),
                ("meet", [one, other], {}),
                ("part", [one, other], {}),
            ]
        )
        answer = api.send("POST", f"/actions/{action}", json={"key": key, "parameters": parameters})
        assert answer.status_code in (200, 404, 409), answer.text
        if answer.ok:
            self.decisions.append(answer.json()["decision"])

    def undo(self, api):
        if self.decisions:
            api.post(f"/decisions/{self.decisions.pop(self.random.randrange(len(self.decisions)))}/undo")

    def migrate_or_roll_back(self, api):
        if self.is_migrated:
            self.scratch.project.rollback()
            self.scratch.git("revert", "--no-edit", "HEAD")
        else:
            self.scratch.edit("ontology/p.yaml", "unit: kg", "unit: g").edit("ontology/p.yaml", "> 5", "> 5000")
            self.scratch.edit("ontology/p.yaml", "[P@1]", "[P@1, P@2]").write({"ontology/m.yaml": IN_GRAMS}).release()
        self.is_migrated = not self.is_migrated


def with_links(api):
    objects = api.objects("P")
    return objects, {key: api.linked("P", key, "knows") for key in objects}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", "2"))))
def test_replaying_the_feed_gives_the_present_objects(scratch, seed):
    history = History(scratch, seed)
    steps = [history.deliver] * 2 + [history.act] * 8 + [history.undo] * 2 + [history.migrate_or_roll_back]
    with api_of(scratch, "app") as api:
        eager, pinned, slow = Replica(api, "P"), Replica(api, "P@1"), Replica(api, "P@1", limit=1)
        for step in history.random.choices(steps, k=30):
            step(api)
            slow.step()
            for replica in (eager, pinned):
                replica.catch_up()
                assert replica.objects == api.objects(replica.type)
        slow.catch_up()
        slow.catch_up()
        assert slow.objects == pinned.objects


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", "2"))))
def test_a_build_changes_nothing_that_actions_have_shown(scratch, seed):
    history = History(scratch, seed)
    with api_of(scratch, "app") as api:
        for between in (history.deliver, history.migrate_or_roll_back, history.deliver):
            for step in history.random.choices([history.act] * 4 + [history.undo], k=10):
                step(api)
            live = with_links(api)
            scratch.build()
            assert with_links(api) == live
            assert {key for (key,) in scratch.rows("SELECT id FROM objects.P")} == live[0].keys()
            between(api)
    assert scratch.project.verify().ok


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", "1"))))
def test_a_history_is_in_one_unit_across_migrations_and_rollbacks(scratch, seed):
    history = History(scratch, seed)
    with api_of(scratch, "app") as api:
        for change in (history.deliver, history.migrate_or_roll_back, history.deliver, history.migrate_or_roll_back):
            change(api)
            for step in history.random.choices([history.act] * 4 + [history.undo], k=4):
                step(api)
            for type_, unit in [("P@1", 1), ("P@2", 1000)][: 1 + history.is_migrated]:
                for key, properties in api.objects(type_).items():
                    stated = api.get(path_of("objects", type_, key, "history"))["items"]
                    sizes = [row for row in stated if row["property"] == "size"]
                    assert all(row["value"] / unit in range(100) for row in sizes)
                    assert [row["value"] for row in sizes if row["in_force"]] == [properties["size"]]


@pytest.mark.slow
def test_the_feed_reports_an_erasure(api, club):
    replica = Replica(api, "Member", limit=1)
    replica.catch_up()
    club.project.erase("Member", ["M1", "M3"], reason="Request")
    assert replica.catch_up() == {"M1": "removed", "M3": "removed"}
    assert replica.catch_up() == {}
    assert replica.objects == api.objects("Member")
