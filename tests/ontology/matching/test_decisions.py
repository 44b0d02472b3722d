import json
import random

import pytest
from people import HEADER, PEOPLE, declare_people, groups
from things import declare, deliver

from forge_dagster import ForgeError
from forge_dagster.ontology.matching.clustering import Clustering
from forge_dagster.services.decisions import confirmation_refusal
from forge_dagster.services.review_queue import ORDERS, open_reviews_sql, with_teaching_value_sql
from forge_dagster.services.session import open_session

ONE, OTHER = "Anna,Berg,1980-01-02,Ringweg~5", "Anna,Berg,1955-11-23,Dorfstr.~77"
#: Two people with two records each. x could be either, and y and z are as doubtful.
LINES = [f"a0,{ONE}", f"a1,{ONE}", f"b0,{OTHER}", f"b1,{OTHER}", "x,Anna,Berg,,"]
LINES += [f"{name},Otto,Kern,," for name in "pqr"]


def build_people(scratch):
    declare_people(scratch, LINES).build()


def build_strictly(scratch):
    declare_people(scratch, LINES).edit("ontology/t.yaml", "0.9", "0.9999").build()


def objects(scratch, type_="Person"):
    return sorted(groups(scratch, type_).values())


def cluster(size, scored, confirmed=(), rejected=(), bits=None):
    """`scored` has the weight of each pair."""
    clustering = Clustering(bits or [0] * size, rejected)
    clustering.join_confirmed((*pair, 0) for pair in confirmed)
    edges = [(*pair, 0, 1 / (1 + 2**-weight), weight) for pair, weight in scored.items()]
    clustering.join_scored(sorted(edges, key=lambda edge: -edge[4]), [1] * size, 0.9)
    roots = [clustering.objects.find(key) for key in range(size)]
    return {frozenset(key for key in range(size) if roots[key] == root) for root in roots}


def test_a_certain_match_outvotes_a_pair_with_a_typing_error():
    assert cluster(3, {(0, 1): 36, (0, 2): 60}) == {frozenset({0, 1, 2})}
    assert len(cluster(3, {(0, 1): 8, (0, 2): 60})) == 2


@pytest.mark.parametrize("seed", range(20))
def test_a_confirmation_joins_two_objects_and_changes_no_other(seed):
    rng = random.Random(seed)
    scored = {tuple(sorted(rng.sample(range(12), 2))): rng.uniform(-5, 25) for _ in range(16)}
    confirmed = []
    for _ in range(4):
        before, pair = cluster(12, scored, confirmed), rng.sample(range(12), 2)
        confirmed.append(pair)
        joined = {each for each in before if not each.isdisjoint(pair)}
        assert cluster(12, scored, confirmed) == before - joined | {frozenset().union(*joined)}


def test_confirmed_duplicates_of_a_distinct_mapping_keep_their_partners():
    scored, bits = {(0, 2): 30, (1, 3): 30}, [1, 1, 2, 2]
    assert len(cluster(4, scored, [(0, 1)], bits=bits)) == 1
    assert frozenset({0, 3}) in cluster(4, scored, [(0, 3)], bits=bits)


@pytest.mark.slow
def test_a_pair_above_the_threshold_says_why_it_waits_and_a_confirmation_joins_it(built):
    scratch = built(build_people)
    assert objects(scratch) == ["a0 a1 x", "b0 b1", "p q r"]
    [(left, right, reason)] = scratch.rows("SELECT left_record, right_record, reason FROM forge.reviews")
    assert reason == "other records of the two objects do not match each other"
    said = scratch.forge("match", "explain", "Person", left, right).stdout
    assert "6 pairs of records between them, of which 2 likely match. crm:a0 and crm:b0 do not." in said
    scratch.project.confirm_match("Person", left, right)
    scratch.build()
    assert (objects(scratch), scratch.rows("FROM forge.reviews")) == (["a0 a1 b0 b1 x", "p q r"], [])


def test_a_confirmation_that_would_tear_an_object_is_refused_with_a_way_out(built):
    scratch = built(build_people)
    project = scratch.project
    project.reject_match("Person", "crm:a0", "crm:b1")
    with open_session(project._workspace, None) as session:
        assert confirmation_refusal(session, "Person", "crm:p", "crm:x") is None
        said = str(confirmation_refusal(session, "Person", "crm:b1", "crm:x"))
    assert "crm:x is one object with crm:a0, and crm:b1 and crm:a0 were rejected in decision 1" in said
    with pytest.raises(ForgeError, match="Undo decision 1, or first reject crm:x and crm:a0"):
        project.confirm_match("Person", "crm:b1", "crm:x")
    project.reject_match("Person", "crm:x", "crm:a0")
    project.confirm_match("Person", "crm:b1", "crm:x")
    scratch.build()
    assert objects(scratch) == ["a0 a1", "b0 b1 x", "p q r"]


def test_a_confirmation_does_not_silently_displace_a_partner_under_distinct_within(scratch):
    ontology = PEOPLE.replace("never_below: 0.5", "distinct_within: [crm]")
    ontology += "---" + PEOPLE.split("---")[1].replace("crm", "shop")
    declare(scratch, ontology, crm=f"{HEADER} a,{ONE} b,{OTHER}", shop=f"{HEADER} x,{ONE}").build()
    with pytest.raises(ForgeError, match="crm:b and crm:a are both from crm, which is in distinct_within"):
        scratch.project.confirm_match("Person", "crm:b", "shop:x")


@pytest.mark.slow
def test_each_split_is_logged_with_its_true_cause(built):
    scratch = built(build_people)
    splits = "SELECT left_record[5:], right_record[5:], method, decision FROM forge.merges WHERE event = 'split'"
    joined = scratch.project.confirm_match("Person", "crm:a1", "crm:p")
    scratch.build()
    # The rejected pair is never one object. It forces a1 and p out of the object that they made.
    rejected = scratch.project.reject_match("Person", "crm:a0", "crm:q")
    deliver(scratch, crm=" ".join([HEADER, *LINES]).replace(f"b1,{OTHER}", "b1,Tim,Voss,1999-09-09,Kai~1")).build()
    found = scratch.rows(splits)
    assert ("b0", "b1", "data", None) in found
    assert {row[2:] for row in found if row[:2] != ("b0", "b1")} == {("decision", rejected)}
    scratch.project.undo(joined)
    scratch.build()
    assert {row[2:] for row in set(scratch.rows(splits)) - set(found)} == {("decision", joined)}


def test_an_undo_that_changes_nothing_says_why(built):
    project = (scratch := built(build_people)).project
    first, second = (project.confirm_match("Person", "crm:p", f"crm:{name}") for name in ("a0", "a1"))
    assert (
        f"stay one object: they are also joined by way of decision {second}."
        in scratch.forge("undo", str(first)).stderr
    )
    assert project.undo(second) is None
    assert "their data merges them too" in project.undo(project.confirm_match("Person", "crm:p", "crm:q"))
    first, second = (project.reject_match("Person", "crm:x", f"crm:{name}") for name in ("a0", "a1"))
    assert f"were rejected in decision {second}" in project.undo(first)
    assert project.undo(second) is None


def test_the_queue_leaves_out_what_pending_decisions_settle(built):
    project = built(build_strictly).project

    def queue():
        with open_session(project._workspace, None) as session:
            rows = with_teaching_value_sql(open_reviews_sql(session))
            pairs = f"SELECT left_record[5:] || right_record[5:] FROM ({rows}) ORDER BY {ORDERS['teaching']}"
            return [pair for (pair,) in session.engine.rows(pairs)]

    assert sorted(queue()) == ["a0x", "b0x", "pq", "pr", "qr"]
    project.confirm_match("Person", "crm:p", "crm:q")
    assert sorted(queue()) == ["a0x", "b0x", "pr"]
    project.reject_match("Person", "crm:q", "crm:r")
    project.confirm_match("Person", "crm:a1", "crm:x")
    assert queue() == ["b0x"]


def test_the_teaching_order_takes_turns_among_kinds_of_pair(engine):
    rows = "('a', 0.5, 'x'), ('b', 0.51, 'x'), ('c', 0.52, 'x'), ('d', 0.6, 'y'), ('e', 0.999, 'z')"
    reviews = (
        "SELECT 'T' AS type, name AS left_record, name AS right_record, probability, [{level: level}] AS evidence "
        f"FROM (VALUES {rows}) t(name, probability, level)"
    )
    found = engine.rows(f"SELECT left_record FROM ({with_teaching_value_sql(reviews)}) ORDER BY {ORDERS['teaching']}")
    assert "".join(name for (name,) in found) == "adbce"


@pytest.mark.slow
def test_a_new_record_with_a_shared_identifier_joins_the_part_that_it_resembles(scratch):
    ontology = """
        {object: T, key: k, properties: {k: {type: text}, name: {type: text}, mail: {type: text}},
         identity: {keys: [mail]}}
        ---
        {mapping: s, object: T, reads: s, key: id, properties: {name: name, mail: mail}}
        """
    rows = "id,name,mail a,Hans~Berg,m b,Tim~Berg,m " + " ".join(f"{n},," for n in range(9))
    declare(scratch, ontology, s=rows).build()
    scratch.project.reject_match("T", "s:a", "s:b")
    deliver(scratch, s=f"{rows} c,TIM~BERG,m").build()
    assert objects(scratch, "T")[-2:] == ["a", "b c"]
    assert deliver(scratch, s=f"{rows} c,Hans~Burg,m").build()["objects.T"].mode == "incremental"
    assert objects(scratch, "T")[-2:] == ["a c", "b"]
    assert scratch.project.verify("T").ok


def build_labelled(scratch):
    clusters = "record,cluster crm:a0,A crm:a1,A crm:b0,B crm:b1,B crm:x,B crm:p,P crm:q,Q crm:gone,Q"
    every_match = "left_record,right_record crm:a1,crm:a0 crm:b0,crm:b1 crm:b1,crm:x"
    some_pairs = "left_record,right_record,is_match crm:a1,crm:a0,yes crm:p,crm:q,no crm:x,crm:b0,yes"
    files = {"clusters": clusters, "every_match": every_match, "some_pairs": some_pairs}
    declare(scratch, PEOPLE, crm=" ".join([HEADER, *LINES]), unclear=f"{some_pairs} crm:p,crm:r,maybe", **files).build()


@pytest.mark.parametrize(
    ("against", "at_default", "at_highest"),
    [("clusters", (2, 3, 2), (2, 0, 2)), ("every_match", (2, 5, 2), (2, 0, 2)), ("some_pairs", (1, 1, 1), (1, 0, 1))],
)
def test_evaluation_counts_pairs_against_each_form_of_labels(built, against, at_default, at_highest):
    report = built(build_labelled).project.evaluate_match("Person", against=against)
    rows = {row.threshold: row for row in report.thresholds}
    assert [(row.found, row.wrong, row.missed) for row in (rows[0.9], rows[0.9999])] == [at_default, at_highest]
    assert (rows[0.9999].precision, rows[0.9999].recall, rows[0.9999].f1) == (1, 0.5, pytest.approx(2 / 3))
    assert rows[report.best_threshold].f1 == max(row.f1 for row in report.thresholds)
    assert len(report.warnings) == (against == "clusters")


@pytest.mark.slow
def test_evaluation_against_decisions_does_not_apply_them(built):
    scratch = built(build_labelled)
    for against, message in [
        (None, "Nobody has confirmed"),
        ("crm", "crm holds no labels"),
        ("unclear", "no clear answer for 1 pair"),
        ("clustrs", "Did you mean"),
    ]:
        with pytest.raises(ForgeError, match=message):
            scratch.project.evaluate_match("Person", against=against)
    scratch.project.reject_match("Person", "crm:p", "crm:q")
    scratch.project.confirm_match("Person", "crm:a0", "crm:a1")
    scratch.build()
    report = json.loads(scratch.forge("match", "evaluate", "Person", "--json").stdout)
    assert [row["precision"] for row in report["thresholds"] if row["threshold"] in (0.9, 0.9999)] == [0.5, 1]
    assert "link_above" in scratch.forge("match", "evaluate", "Person").stdout
