from collections import Counter
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from naive import DAYS, FIRST_ARRIVAL, Row, World, stored
from projects import Scratch

COLUMNS = ("id", "number", "start", "end", "quality", "name", "note", "size", "site", "tags")
DAY_ZERO = date(2020, 1, 10)
DAY = "coalesce(date_diff('day', DATE '2020-01-10', {}::DATE), {})"
FEEDS = """quality: quality, properties: {
  number: number, name: name, note: note, size: size, site: site, tags: {sql: "string_split(tags, '')"}}"""
OBJECT = "* REPLACE (tags::TEXT AS tags)"
ONTOLOGY = """
{{object: Site, key: code, properties: {{code: {{type: text}}}}}}
---
object: Thing
key: number
properties:
  number: {{type: text}}
  tags: {{type: text, many: true, pattern: '[a-z]'}}
  name: {{type: text, required: true, resolve: {{leading: [b, a]}}}}
  note: {{type: text}}
  size: {{type: integer, min: 0, resolve: quality}}
  site: {{type: reference, to: Site{resolve}}}
---
{{link: hosts, between: [Site, Thing], cardinality: {cardinality}, via: Thing.site}}
---
{{mapping: a, object: Thing, reads: a, key: id, {feeds}}}
---
{{mapping: b, object: Thing, reads: b, key: id, valid_from: start, {feeds}}}
---
{{mapping: c, object: Thing, reads: c, key: id, valid_from: start, valid_to: end, {feeds}}}
---
action: toggle
object: Thing@1
parameters: {{tag: text}}
set: {{tags: "if($tag IN tags, list_filter(tags, lambda tag: tag <> $tag), list_append(tags, $tag))"}}
"""

VALUES = {
    "number": st.sampled_from(["T1", "T1", "T1", "T2", "T2", None]),
    "start": st.sampled_from([0, 1, 2, 3, None]),
    "end": st.sampled_from([None, None, 1, 2, 3, 4]),
    "quality": st.sampled_from([None, 1, 2]),
    "name": st.sampled_from(["x", "y", None]),
    "note": st.sampled_from([None, "p", "q"]),
    "size": st.sampled_from([None, 1, 2, 3, 4, -1]),
    "site": st.sampled_from([None, "A", "A", "B", "C"]),
    "tags": st.sampled_from([None, "p", "q", "qp", "prp", "q!"]),
}
PICK = st.integers(0, 50)
NEW = st.builds(Row, mapping=st.sampled_from("abc"), id=st.integers(1, 2), **VALUES)
EDITS = st.one_of(
    st.tuples(st.just("add"), NEW),
    st.tuples(st.just("withdraw"), PICK),
    st.sampled_from(list(VALUES)).flatmap(lambda name: st.tuples(st.just(name), st.tuples(PICK, VALUES[name]))),
)
DECISIONS = st.lists(st.tuples(st.sampled_from(["decide", "decide", "undo", "tag", "tag", "untag"]), PICK), max_size=4)
ROUNDS = st.lists(st.tuples(st.lists(EDITS, max_size=4), DECISIONS, st.integers(0, 4)), min_size=2, max_size=5)


def edited(rows, edits):
    rows = [vars(row) for row in rows]
    for kind, detail in edits:
        if kind == "add":
            rows.append(vars(detail))
        elif kind == "withdraw" and rows:
            del rows[detail % len(rows)]
        elif rows:
            rows[detail[0] % len(rows)] = {**rows[detail[0] % len(rows)], kind: detail[1]}
    unmapped = {"a": {"start": None, "end": None}, "b": {"end": None}, "c": {}}
    return [Row(**{**row, **unmapped[row["mapping"]]}) for row in rows]


def day(number):
    return DAY_ZERO + timedelta(days=number)


def deliver(scratch, rows):
    def cell(row, name):
        value = getattr(row, name)
        return "" if value is None else str(day(value) if name in ("start", "end") else value)

    for mapping in "abc":
        lines = [",".join(cell(row, name) for name in COLUMNS) for row in rows if row.mapping == mapping]
        scratch.write({f"{mapping}.csv": "\n".join([",".join(COLUMNS), *lines, ""])})


def open_conflicts(scratch):
    rows = scratch.rows("SELECT property, object, [each.value FOR each IN candidates], id FROM forge.conflicts")
    found = {(about, subject, frozenset(values)): conflict for about, subject, values, conflict in rows}
    assert len(found) == len(rows)
    return found


def decide(scratch, decisions, wishes):
    conflicts = sorted(open_conflicts(scratch).items(), key=lambda item: item[1]) if wishes else []
    for kind, pick in wishes:
        if kind == "undo" and decisions:
            number = list(decisions)[pick % len(decisions)]
            scratch.project.undo(number)
            del decisions[number]
        elif kind in ("decide", "undo") and conflicts:
            (about, subject, values), conflict = conflicts.pop(pick % len(conflicts))
            chosen = sorted(values)[pick // 7 % len(values)]
            number = scratch.project.resolve_conflict(conflict, choose=chosen, reason="Seen on site")
            decisions[number] = about, subject, values, chosen


def edit_tags(scratch, world, edits, wishes):
    """Toggle tags and undo that. Each action sees those before it, although nothing is built in between."""
    for kind, pick in wishes:
        since, tag = DAYS[pick % len(DAYS)], "pq"[pick % 2]
        numbers = sorted(world.winners(since).keys() & world.winners(DAYS[-1]).keys())
        if kind == "untag" and edits:
            decision = list(edits)[pick % len(edits)]
            scratch.project.undo(decision)
            del edits[decision]
        elif kind == "tag" and numbers:
            number = numbers[pick // 7 % len(numbers)]
            adds = tag not in replace(world, tag_edits=list(edits.values())).tags(number, since)
            report = scratch.project.act("toggle", number, {"tag": tag}, valid_from=day(since))
            edits[report.decision] = number, tag, adds, since


def compare_every_day(scratch, world, run):
    objects = " UNION ALL ".join(f"SELECT {d}, {OBJECT} FROM objects.Thing(valid_at := '{day(d)}')" for d in DAYS)
    expected = [(d, *values) for d in DAYS for values in world.objects(d)]
    assert Counter(scratch.rows(objects, known_at=run)) == Counter(expected)
    links = " UNION ALL ".join(f"SELECT {d}, * FROM links.hosts(valid_at := '{day(d)}')" for d in DAYS)
    assert Counter(scratch.rows(links, known_at=run)) == Counter(
        (row[0], row[-1], row[1]) for row in expected if row[-1]
    )


def compare_statements(scratch, worlds):
    """A statement is known from the first build that gives it to the first that does not."""
    runs = "SELECT finished_at FROM forge.runs WHERE dataset = 'objects.Thing' AND run = '{}'"
    times = [next(iter(scratch.rows(runs.format(run))), (None,))[0] for run in worlds] + [None]
    known = [world.statements() for world in worlds.values()] + [set()]
    world = list(worlds.values())[-1]
    last = world.winners(DAYS[-1])
    expected = []
    for first, statements in enumerate(known):
        for statement in statements - (known[first - 1] if first else set()):
            gone = next(later for later in range(first, len(known)) if statement not in known[later])
            number, record, name, value, _, end = statement
            won = last.get(number, {}).get(name)
            if name == "tags":
                wins = number in last and value in world.tags(number, DAYS[-1])
            else:
                wins = bool(won) and (won.record, str(getattr(won, name))) == (record, value)
            wins = wins and (end, gone) == (DAYS.stop, len(worlds))
            expected.append((*statement, times[first], times[gone], wins))
    span = f"{DAY.format('valid_from', DAYS.start)} AS first, {DAY.format('valid_to', DAYS.stop)} AS last"
    sql = f"SELECT object, record, property, value, {span}, known_from, known_to, in_force FROM statements.Thing"
    assert Counter(scratch.rows(f"{sql} WHERE first < last AND decision IS NULL")) == Counter(expected)


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 3)
@given(
    first=st.lists(NEW, min_size=3, max_size=9),
    rounds=ROUNDS,
    site_resolves=st.booleans(),
    one_to_one=st.booleans(),
    large_from=st.sampled_from([0, 1000]),
)
def test_objects_equal_a_naive_model_at_every_pair_of_instants(first, rounds, site_resolves, one_to_one, large_from):
    with (
        TemporaryDirectory() as folder,
        patch("forge_dagster.pipeline.context.MAX_CHANGE_IN_SMALL_TABLE", 1000),
        patch("forge_dagster.ontology.objects.step.MIN_BULK_CLAIMS", large_from),
        patch("forge_dagster.ontology.objects.step.MIN_ROWS_TO_PROBE", large_from),
        patch("forge_dagster.ontology.records.step.MIN_ROWS_TO_COUNT_FIRST", large_from),
    ):
        sources = "".join(f"  {name}: {{path: {name}.csv, mode: snapshot, may_be_empty: true}}\n" for name in "abc")
        ontology = ONTOLOGY.format(
            resolve=", resolve: latest" * site_resolves,
            cardinality="one_to_one" if one_to_one else "one_to_many",
            feeds=FEEDS,
        )
        scratch = Scratch(Path(folder)).write(
            {"forge.yaml": f"name: t\nsources:\n{sources}", "ontology/t.yaml": ontology}
        )
        given_rows, rows, decisions, tag_edits, worlds = first, [], {}, {}, {}
        for number, (edits, wishes, full) in enumerate([([], [], 0), *rounds]):
            decide(scratch, decisions, wishes)
            if worlds:
                edit_tags(scratch, list(worlds.values())[-1], tag_edits, wishes)
            given_rows = edited(given_rows, edits)
            deliver(scratch, given_rows)
            build = scratch.build(full=full == 4)
            assert "in full" not in build["objects.Thing"].reason
            rows, refusing = stored(given_rows, rows, FIRST_ARRIVAL + number)
            world = World(rows, list(decisions.values()), site_resolves, one_to_one, list(tag_edits.values()))
            worlds[build.report.run] = world
            assert Counter(scratch.rows(f"SELECT {OBJECT} FROM objects.Thing")) == Counter(world.objects(DAYS[-1]))
            assert set(open_conflicts(scratch)) == world.conflicts()
            withheld = {row.record for row in rows if row.holds(DAYS[-1]) and row.number not in world.winners(DAYS[-1])}
            listed = scratch.rows("SELECT DISTINCT record, object IS NULL FROM forge.rejects")
            assert set(listed) == {(record, True) for record in refusing} | {(record, False) for record in withheld}
        for run, world in worlds.items():
            compare_every_day(scratch, world, run)
        compare_statements(scratch, worlds)
        assert {each.name: each.status for each in scratch.project.verify().datasets if each.status != "equal"} == {}
