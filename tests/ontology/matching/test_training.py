"""Training without labels on generated data of several kinds, and with labels."""

import random
from collections import Counter

import pyarrow as pa
import pytest
from catalogues import companies, credits, lookalikes, products
from people import crowd, declare_people, word

from forge_dagster.ontology.matching.features import compared_fields, normalize_sql
from forge_dagster.ontology.matching.graph import MatchGraph
from forge_dagster.ontology.matching.matcher import Matcher
from forge_dagster.ontology.matching.plausibility import implausibilities
from forge_dagster.ontology.matching.rivals import LEVELS, rank_sql
from forge_dagster.ontology.matching.spec import Match
from forge_dagster.ontology.matching.stored_model import uncompared_copies_warning
from forge_dagster.store.records import Decision


def matcher_of(engine, rows, match):
    records = [f"{number:05}" for number in range(len(rows))]
    columns = {"record": records, "key": records, "mapping": [row[0] for row in rows]}
    columns |= {f"f{n}_given": pa.array([row[2 + n] for row in rows], pa.string()) for n in range(len(match.compare))}
    given = f"SELECT *, true AS given, 0 AS since FROM {engine.load_arrow(pa.table(columns))}"
    return Matcher(engine, "T", match, normalize_sql(engine, given, compared_fields(match)))


def objects_of(engine, matcher, match, model):
    edges = f"FROM {engine.materialize(matcher.score_edges(model, matcher.pairs_to_score(model, None)))}"
    graph = MatchGraph.of(engine, f"FROM {matcher.rows}", edges, None, [], match, model.weights).with_decisions([])
    objects = graph.objects_around(f"SELECT record FROM {matcher.rows}")
    return engine.materialize(f"SELECT *, record AS key FROM {objects}")


def quality(engine, rows, decisions=(), **settings):
    """Pairwise precision and recall."""
    match = Match(**settings)
    matcher = matcher_of(engine, rows, match)
    objects = objects_of(engine, matcher, match, matcher.train(decisions))
    found = [label for (label,) in engine.rows(f"SELECT object FROM {objects} ORDER BY record")]
    truth = [row[1] for row in rows]
    right, merged, true = (
        sum(n * (n - 1) for n in Counter(labels).values()) for labels in (zip(found, truth, strict=True), found, truth)
    )
    return right / max(merged, 1), right / true


@pytest.mark.parametrize("compare", [{"title": "text", "price": "number"}, {"title": "text"}])
def test_products_of_two_shops_are_told_from_their_siblings(engine, compare):
    assert min(quality(engine, products(), compare=compare, distinct_within=["a", "b"])) > 0.93


@pytest.mark.parametrize("settings", [{"distinct_within": ["a", "b"]}, {"distinct_within": ["a"]}, {}])
def test_one_informative_property_is_enough(engine, settings):
    precision, recall = quality(engine, credits(), compare={"title": "text", "name": "name"}, **settings)
    assert (precision > 0.97, recall > 0.85) == (True, True)


def test_common_names_alone_merge_nothing(engine):
    rng = random.Random(1)
    firsts, lasts = ([word(rng, 3) for _ in range(40)] for _ in range(2))
    rows = [("a", n, f"{rng.choice(firsts)} {rng.choice(lasts)}") for n in range(600)]
    match = Match(compare={"name": "name"})
    assert "one property alone" in matcher_of(engine, rows, match).train().shortfall


@pytest.mark.parametrize("columns", [(2, 3, 4), (2, 5), (2,)])
def test_companies_with_many_records_each_stay_whole_beyond_the_budget(engine, monkeypatch, columns):
    monkeypatch.setattr("forge_dagster.ontology.matching.matcher.pair_budget", lambda records: 20_000)
    kinds = {2: "name", 3: "address", 4: "phone", 5: "text"}
    rows = [(*row[:2], *(row[column] for column in columns)) for row in companies()]
    assert min(quality(engine, rows, compare={f"p{column}": kinds[column] for column in columns})) > 0.95


def street(rng):
    return f"{rng.randrange(1, 99)} {word(rng, 3)} Road"


def two_words(rng):
    return f"{word(rng, 3)} {word(rng, 3)}"


LOOKALIKES = {
    "households": (
        {"name": "name", "street": "address"},
        lambda rng: (word(rng, 4), street(rng)),
        lambda rng, home, _: (f"{word(rng, 3)} {home[0]}", home[1]),
    ),
    "flats": (
        {"street": "address", "postcode": "code"},
        lambda rng: (street(rng), str(rng.randrange(10**4, 10**5))),
        lambda rng, house, member: (f"Flat {'ABCDEFGH'[member]}, {house[0]}", house[1]),
    ),
    "shops of a chain": (
        {"name": "name", "place": "location"},
        two_words,
        lambda rng, name, _: (name, f"{rng.uniform(45, 55):.4f}, {rng.uniform(5, 15):.4f}"),
    ),
    "products of a maker": (
        {"maker": "name", "title": "text"},
        two_words,
        lambda rng, maker, _: (maker, two_words(rng)),
    ),
}


@pytest.mark.parametrize("kind", LOOKALIKES)
def test_different_things_that_share_a_value_stay_apart(engine, kind):
    compare, shared, own = LOOKALIKES[kind]
    assert min(quality(engine, lookalikes(shared, own), compare=compare)) > 0.9


def test_rejections_teach_that_a_difference_which_looks_like_a_slip_matters(engine):
    rng, rows = random.Random(1), []
    for cluster in range(200):
        name, home, code = two_words(rng), street(rng), rng.randrange(10**5, 10**6)
        rows.append(("a", cluster, name, home, f"{code}1"))
        if cluster < 60:
            is_twin = cluster % 2
            rows.append(("a", -cluster if is_twin else cluster, name, home, f"{code}{1 + is_twin}"))
    pairs = [[f"{2 * cluster:05}", f"{2 * cluster + 1:05}"] for cluster in range(1, 20, 2)]
    rejections = [Decision("t", "reject", {"records": pair}, "x", None, "", id=n) for n, pair in enumerate(pairs, 1)]
    compare = {"name": "name", "street": "address", "code": "code"}
    assert quality(engine, rows, compare=compare) == (0.5, 1)
    assert quality(engine, rows, rejections, compare=compare) == (1, 1)


@pytest.mark.slow
def test_train_reports_the_decisions_that_it_has_learnt_from(scratch):
    lines = crowd(20, twice=0)
    declare_people(scratch, lines).build()
    untaught = scratch.project.train_match("Person")
    scratch.project.confirm_match("Person", "crm:1-1", "crm:1-2")
    scratch.project.undo(scratch.project.reject_match("Person", "crm:1-3", "crm:1-4"))
    assert "20 records and 1 decided pair." in scratch.forge("match", "train", "Person").stdout
    assert scratch.project.train_match("Person").prior > untaught.prior


def test_a_pair_is_ranked_among_the_pairs_of_its_two_records(engine):
    weights = {"ax": 9, "ay": 7, "by": 5, "cz": 20, "dv": 4, "dw": 4, "eu": 8, "Eu": 6, "fs": -30, "gt": 9, "ht": 8}
    rows = ", ".join(f"('{pair[0]}', '{pair[1]}', {weight}::DOUBLE)" for pair, weight in weights.items())
    pairs = engine.materialize(
        "SELECT *, 'one' AS l_mapping, 'other' AS r_mapping, lower(l) AS l_key, r AS r_key, l = 'g' AS is_rejected "
        f"FROM (VALUES {rows}) t(l, r, weight)"
    )

    def ranks(*distinct_within):
        found = engine.rows(f"SELECT l || r, rank FROM ({rank_sql(engine, pairs, distinct_within, floor=-10)})")
        return {level: sorted(pair for pair, rank in found if LEVELS[rank] == level) for level in LEVELS}

    assert ranks("one", "other") == {
        "best by far": ["Eu", "cz", "eu", "ht"],
        "best": ["ax"],
        "best free": ["by"],
        "tied": ["dv", "dw"],
        "outranked": ["ay", "fs", "gt"],
    }
    assert ranks("one")["outranked"] == ["by", "fs", "gt"]


def test_an_implausible_result_is_reported(engine):
    match = Match(compare={"title": "text", "name": "name"})
    matcher = matcher_of(engine, credits(), match)
    model = matcher.train()

    def warnings(objects):
        return " ".join(implausibilities(engine, matcher, objects, "T", ()))

    assert warnings(objects_of(engine, matcher, match, model)) == ""
    apart, as_one = (f"(SELECT record, key, {label} AS object FROM {matcher.rows})" for label in ("key", "1"))
    assert "share a title that hardly any other record has, but matching has merged 0 of them" in warnings(apart)
    assert "records into one object" in warnings(as_one)


@pytest.mark.parametrize("copies", [300, 3000])
def test_identical_records_are_merged_or_reported_and_spoil_no_others(engine, copies):
    rng = random.Random(1)
    rows = [("a", n, two_words(rng), street(rng)) for n in range(200)]
    rows += rows[:50] + [("a", -1, "Sam Vole", "1 Tavo Road")] * copies
    match = Match(compare={"name": "name", "street": "address"})
    matcher = matcher_of(engine, rows, match)
    model = matcher.train()
    count = engine.value(f"SELECT count(DISTINCT object) FROM {objects_of(engine, matcher, match, model)}")
    warning = uncompared_copies_warning(matcher, model)
    if copies == 300:
        assert (count, warning) == (201, None)
    else:
        assert (count, warning.startswith("3,000 records are equal")) == (3200, True)
