import random
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
from catalogues import declare_shops, deliver_products, products
from hypothesis import given, settings
from hypothesis import strategies as st
from projects import Scratch
from things import declare, deliver

from forge_dagster import ForgeError

ONTOLOGY = """
    object: T
    key: number
    properties:
      {number: {type: text}, vat: {type: text}, name: {type: text}, code: {type: text}, to: {type: reference, to: T}}
    identity: {keys: [vat], max_shared: 3, match: {compare: {name: name, code: code}, distinct_within: [b]}}
    ---
    {mapping: a, object: T, reads: a, key: id, properties: {number: no, vat: vat, name: name, code: code, to: to}}
    ---
    {mapping: b, object: T, reads: b, key: id,
     properties: {vat: vat, name: name, code: code, to: {column: to, keyed_by: a}}}
    """
RECORDS = st.sampled_from([f"{mapping}:{n}" for mapping in "ab" for n in range(1, 6)])
ROWS = st.tuples(
    st.sampled_from(["", "", "1", "2", "3", "4"]),
    st.sampled_from(["", "", "", "V1", "V2"]),
    st.sampled_from(["Berg", "Burg", "Kern", ""]),
    st.sampled_from(["1111", "1112", "7890", ""]),
    st.sampled_from(["", "1", "2", "a:3"]),
)
WISHES = st.lists(st.tuples(st.sampled_from(["confirm", "reject", "undo"]), RECORDS, RECORDS), max_size=3)
ROUNDS = st.lists(st.tuples(st.dictionaries(RECORDS, st.none() | ROWS, max_size=3), WISHES), min_size=2, max_size=4)


def decide(project, decisions, wishes):
    for kind, *pair in wishes:
        with suppress(ForgeError):
            if kind != "undo":
                decisions[getattr(project, f"{kind}_match")("T", *pair)] = kind, pair
            elif decisions:
                project.undo(decisions.popitem()[0])


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 4)
@given(first=st.dictionaries(RECORDS, ROWS, min_size=5), rounds=ROUNDS)
def test_increments_equal_full_builds_and_keep_decisions_and_keys(first, rounds):
    with (
        TemporaryDirectory() as folder,
        patch("forge_dagster.pipeline.context.MAX_CHANGE_IN_SMALL_TABLE", 1000),
        patch("forge_dagster.ontology.objects.step.MIN_ROWS_TO_PROBE", 0),
    ):
        scratch, rows, decisions, before = declare(Scratch(Path(folder)), ONTOLOGY, a="", b=""), {}, {}, {}
        for edits, wishes in [(first, []), *rounds]:
            decide(scratch.project, decisions, wishes)
            old_rows, rows = rows, {record: row for record, row in (rows | edits).items() if row}
            for mapping in "ab":
                lines = [",".join([record[2:], *row]) for record, row in rows.items() if record[0] == mapping]
                deliver(scratch, **{mapping: " ".join(["id,no,vat,name,code,to", *lines])})
            build = scratch.build()
            assert "an error" not in build["objects.T"].reason
            assert [each for each in scratch.project.verify("T").datasets if each.status != "equal"] == []
            now = dict(scratch.rows("FROM identity.T"))
            assert sorted(set(now.values())) == [
                key for (key,) in scratch.rows("SELECT number FROM objects.T ORDER BY 1")
            ]
            if build.check("objects.T", "decisions").passed:
                for kind, (one, other) in decisions.values():
                    assert not {one, other} <= now.keys() or (now[one] == now[other]) == (kind == "confirm")
            for key in set(before.values()):
                members = {record for record in before if before[record] == key}
                untouched = all(rows.get(record, "?")[0] == old_rows[record][0] for record in members)
                if untouched and members == {record for record in now if now[record] == now[min(members)]}:
                    assert now[min(members)] == key or key in now.values()
            before = now


def build_shops(scratch):
    declare_shops(scratch, products(60)).build()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_increments_equal_full_builds_where_new_records_change_the_rank_of_old_pairs(built, seed):
    scratch, rng, rows, decisions = built(build_shops), random.Random(seed), dict(enumerate(products(60))), {}
    for _ in range(3):
        merged = scratch.rows("SELECT left_record, right_record FROM forge.merges ORDER BY ALL")
        decide(scratch.project, decisions, [(rng.choice(["reject", "reject", "undo"]), *rng.choice(merged))])
        for number in rng.sample(sorted(rows), 8):
            mapping, cluster, title, price = rows.pop(number) if rng.random() < 0.4 else rows[number]
            # A copy in either shop is a rival of the pair that the record was in.
            rival = rng.choice([title, f"{title} pro", title[:-2], title.replace("a", "e")])
            rows[rng.choice([number, max(rows) + 1])] = (rng.choice([mapping, "a"]), cluster, rival, price)
        assert deliver_products(scratch, rows).build()["objects.T"].mode == "incremental"
        assert [each for each in scratch.project.verify("T").datasets if each.status != "equal"] == []


@pytest.mark.slow
def test_a_rank_is_explained_and_a_file_of_weights_gives_the_same_model(built):
    scratch = built(build_shops)
    latest_model = "SELECT arg_max(match_model, finished_at) FROM forge.runs WHERE dataset = 'objects.T'"
    model = scratch.value(latest_model)
    [(left, right, probability, evidence)] = scratch.rows(
        "SELECT left_record, right_record, probability, evidence FROM forge.merges ORDER BY ALL LIMIT 1"
    )
    pair = scratch.project.explain_match("T", left, right)
    assert (pair.probability, pair.evidence, pair.blocked) == (probability, evidence, True)
    assert [row["property"] for row in evidence] == ["title", "title", "price", "(rivals)"]
    assert pair.weight == pytest.approx(pair.prior + sum(row["weight"] for row in evidence), abs=0.05)

    assert "(rivals)" in scratch.project.train_match("T").levels
    scratch.build()
    assert scratch.value(latest_model) == model
    [error] = scratch.edit("ontology/t.yaml", ", distinct_within: [a, b]", "").errors()
    assert "rank rivals, but T has no distinct_within. Run forge match train T" in error
