import json

import pytest
from people import HEADER, PEOPLE, crowd, declare_people, groups
from things import declare, deliver

from forge_dagster import ForgeError
from forge_dagster.ontology.matching.clustering import Clustering

FEW = [
    "1,Jürgen,Müller,1970-03-04,Hauptstraße~5",
    "2,Juergen,Mueller,04.03.1970,Haupt~Str.~5",
    "3,Anna,Berg,1980-01-02,Ringweg~1",
    "4,Anna,Berg,,Marktplatz~9",
    "5,Anne,Berg,,",
    "6,Otto,Kern,1955-07-08,Dorfstr.~2",
]


def model_of(scratch):
    return scratch.value("SELECT arg_max(match_model, finished_at) FROM forge.runs WHERE dataset = 'objects.Person'")


@pytest.mark.slow
def test_a_few_rows_match_on_default_weights_and_the_rest_waits_for_review(scratch):
    build = declare_people(scratch, FEW).edit("ontology/t.yaml", "0.9", "0.9999").build()
    assert "default weights: 6 records are too few" in build["objects.Person"].warnings[0]
    assert sorted(groups(scratch, "Person").values()) == ["1 2", "3", "4", "5", "6"]
    assert scratch.rows("SELECT method, threshold, model, evidence[1].level FROM forge.merges") == [
        ("score", 0.9999, model_of(scratch), "same")
    ]
    reviews = "SELECT left_record[5:], right_record[5:] FROM forge.reviews ORDER BY ALL"
    assert scratch.rows(reviews) == [("3", "4"), ("3", "5"), ("4", "5")]
    evidence = scratch.value("SELECT evidence FROM forge.reviews WHERE right_record = 'crm:4'")
    assert [(each["level"], each["weight"] > 0, each["right_value"]) for each in evidence[1:]] == [
        ("same", True, "Berg"),
        ("missing", False, None),
        ("different", False, "Marktplatz 9"),
    ]
    scratch.project.confirm_match("Person", "crm:3", "crm:4")
    scratch.build()
    assert scratch.rows(reviews) == [("3", "5")]
    scratch.project.reject_match("Person", "crm:4", "crm:5")
    scratch.project.reject_match("Person", "crm:1", "crm:2")
    scratch.build()
    assert (scratch.rows(reviews), sorted(groups(scratch, "Person").values())) == ([], ["1", "2", "3 4", "5", "6"])


def test_explain_shows_a_pair_that_no_block_gives(scratch):
    declare_people(scratch, FEW).edit(
        "ontology/t.yaml", "    link_above", "    block: [[born]]\n    link_above"
    ).build()
    pair = json.loads(scratch.forge("match", "explain", "Person", "crm:5", "crm:3", "--json").stdout)
    assert (pair["blocked"], pair["objects"], pair["probability"] > 0.9) == (False, ["crm:3", "crm:5"], True)
    assert pair["weight"] == pytest.approx(pair["prior"] + sum(each["weight"] for each in pair["evidence"]), abs=0.05)
    assert "are one Person" in scratch.forge("match", "explain", "Person", "crm:1", "crm:2").stdout


def test_distinct_within_gives_each_record_one_partner_at_most(scratch):
    shop = PEOPLE.split("---")[1].replace("crm", "shop")
    ontology = PEOPLE.replace("never_below: 0.5", "distinct_within: [crm]") + "---" + shop
    same = "Ada,Berg,1980-01-02,Ringweg~1"
    declare(scratch, ontology, crm=f"{HEADER} a,{same} b,{same}", shop=f"{HEADER} x,{same} y,{same}").build()
    assert sorted(groups(scratch, "Person").values()) == ["a x y", "b"]
    assert not scratch.rows("FROM forge.reviews")


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_one_record_does_not_chain_two_groups(size):
    bridge = 2 * size
    pairs = [(a, b) for a in range(bridge) for b in range(a) if a // size == b // size]
    edges = [(*pair, 0, 1.0, 40) for pair in pairs] + [(bridge, other, 0, 0.99, 6.6) for other in range(bridge)]
    clustering = Clustering([0] * (bridge + 1), [])
    clustering.join_scored(edges, [1] * (bridge + 1), 0.9)
    assert len({clustering.objects.find(member) for member in range(bridge + 1)}) == 2


def test_a_bridge_does_not_chain_groups_that_share_identifiers_and_a_household_stays_apart(scratch):
    one, other = "Anna,Berg,1980-01-02,Ringweg~5", "Anna,Berg,1955-11-23,Dorfstr.~77"
    lines = [f"{name}{n},{row}" for name, row in (("a", one), ("b", other)) for n in range(3)]
    lines += ["x,Anna,Berg,,", "y,Otto,Berg,1948-06-09,Ringweg~5", "p,Eva,n/a,0000-00-00,-", "q,Tim,n/a,0000-00-00,-"]
    declare_people(scratch, lines).edit("ontology/t.yaml", "  match:", "  keys: [born]\n  match:").build()
    assert sorted(groups(scratch, "Person").values()) == ["a0 a1 a2 x", "b0 b1 b2", "p", "q", "y"]
    without_match = PEOPLE[: PEOPLE.index("    identity")] + "    identity: {}\n    ---" + PEOPLE.split("---")[1]
    assert scratch.write({"ontology/t.yaml": without_match}).build()["objects.Person"].rows == len(lines)


@pytest.mark.slow
def test_the_model_is_trained_once_and_new_records_give_what_a_full_run_gives(scratch):
    lines = crowd(400)
    assert declare_people(scratch, lines[:500]).build()["objects.Person"].warnings == ()
    model, before = model_of(scratch), groups(scratch, "Person")
    lines[10] = lines[10].replace(",", ",x", 1)
    assert deliver(scratch, crm=" ".join([HEADER, *lines[3:]])).build()["objects.Person"].mode == "incremental"
    found = groups(scratch, "Person")
    assert all(
        records.split() in ([first], [first, first + "b"])
        for records in found.values()
        for first in records.split()[:1]
    )
    assert len(found) == len({line.split(",")[0].rstrip("b") for line in lines[3:]})
    assert len(before.keys() - found.keys()) <= 3
    assert scratch.project.verify("Person").ok
    scratch.edit("ontology/t.yaml", "0.9", "0.95").build(full=True)
    assert model_of(scratch) == model
    flood = [f"f{n},,,1900-01-01," for n in range(30)]
    [warning] = deliver(scratch, crm=" ".join([HEADER, *lines, *flood])).build()["objects.Person"].warnings
    assert "30 records now share a born that it takes for rare" in warning
    [warning] = deliver(scratch, crm=" ".join([HEADER, *lines, *crowd(500, 2)])).build()["objects.Person"].warnings
    assert "outgrown the match model: it was made for 500 records" in warning


@pytest.mark.slow
def test_trained_weights_are_a_repeatable_file_without_values_that_then_rules(scratch):
    lines = crowd(300)
    declare_people(scratch, lines).build()
    model, file = model_of(scratch), scratch.root / "ontology/person.weights.yaml"
    assert "person.weights.yaml" in scratch.forge("match", "train", "person").stdout
    text = file.read_text()
    assert not any(cell in text for line in lines for cell in line.split(",")[1:] if cell)
    deliver(scratch, crm=" ".join([HEADER, *reversed(lines)])).build()
    assert model_of(scratch) == model
    scratch.project.train_match("Person")
    assert file.read_text() == text
    prior = next(line for line in text.splitlines() if line.startswith("prior"))
    build = scratch.edit("ontology/person.weights.yaml", prior, "prior: -50").build()
    assert "match model changed" in build["objects.Person"].reason
    assert build["objects.Person"].rows > 350
    [error] = scratch.edit("ontology/t.yaml", "street: address", "street: text").errors()
    assert "do not fit how Person compares street. Run forge match train Person" in error
    scratch.project.train_match("Person")
    assert scratch.build()["objects.Person"].rows == 300


@pytest.mark.slow
def test_no_duplicates_an_empty_column_and_an_empty_source_work_with_a_warning(scratch):
    assert "no records from crm" in declare_people(scratch, []).build()["objects.Person"].warnings[-1]
    lines = [line.rpartition(",")[0] + "," for line in crowd(300, twice=0)]
    built = deliver(scratch, crm=" ".join([HEADER, *lines])).build()["objects.Person"]
    assert built.rows == 300
    assert ["too few duplicates" in built.warnings[0], "value for street" in built.warnings[1]] == [True, True]
    assert deliver(scratch, crm=" ".join([HEADER, *lines, "x" + lines[0]])).build()["objects.Person"].rows == 300


def test_a_block_that_would_explode_is_refused_with_its_value(scratch):
    lines = [f"{n},a{n},b{n},unknown," for n in range(3000)]
    declare_people(scratch, lines).edit("ontology/t.yaml", "    link_above", "    block: [last, born]\n    link_above")
    error = scratch.build(ok=False)["objects.Person"].error
    assert 't.yaml:8: The blocks would give 4,498,500 pairs: 3,000 records share "unknown" in the block [born]' in error


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("first: name,", "frist: name,", 'no property "frist". Did you mean "first"?'),
        ("first: name,", "first: nam,", 'Did you mean "name"?'),
        ("born: date", "born: {kind: date, tolerance: 2}", "is not a duration"),
        ("first: name,", "first: {kind: name, tolerance: 2d},", "Only a date, a number and a location"),
        ("0.5", "0.95", "never_below, 0.95, is above link_above"),
        ("never_below: 0.5", "distinct_within: [erp]", 'no mapping "erp"'),
        ("never_below: 0.5", "block: [[town]]", 'no property "town"'),
        ("  match:", "  crosswalk: crm\n  match:", 'crm has no column "'),
    ],
)
def test_a_mistake_is_explained(scratch, old, new, message):
    assert message in declare_people(scratch, FEW).edit("ontology/t.yaml", old, new).errors()[0]


def test_matching_a_type_without_identity_is_explained(scratch):
    declare(scratch, "{object: T, key: id, properties: {id: {type: text}}}", s="id").build()
    with pytest.raises(ForgeError, match="T has no identity"):
        scratch.project.explain_match("T", "a:1", "a:2")
    with pytest.raises(ForgeError, match=r"no type .* with identity\.match"):
        scratch.project.train_match("T")
