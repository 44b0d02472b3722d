import pyarrow as pa
import pytest

from forge_dagster.ontology.matching.comparison_kinds import KINDS
from forge_dagster.ontology.matching.features import compared_fields, normalize_sql
from forge_dagster.ontology.matching.matcher import Matcher
from forge_dagster.ontology.matching.reports import evidence_sql
from forge_dagster.ontology.matching.spec import Match

#: Each pair of values with the level at which they agree.
CASES = {
    "name": [
        ("Jörg Müller", "JOERG MUELLER", "same"),
        ("Dr. Weiß", "Weiss", "same"),
        ("Acme GmbH & Co. KG", "ACME", "same"),
        ("O'Brien", "obrien", "same"),
        ("Berg, Ada", "Ada Berg", "rearranged"),
        ("Meier", "Meyer", "one slip"),
        ("Martha", "Marhta", "one slip"),
        ("Ada Berg", "A. Berg", "shortened"),
        ("Иванов", "Иванова", "one slip"),
        ("Monika Schulz", "Marie Schulz", "other first word"),
        ("Ing Bank", "Bank", "shortened"),
        ("Иван Петров", "Ivan Petrov", "other script"),
        ("Юрий Гагарин", "Jurij Gagarin", "other script"),
        ("王小明", "Xiaoming Wang", "other script"),
        ("محمد", "Mohammed", "other script"),
        ("Γιώργος", "ΓΙΩΡΓΟΣ", "same"),
        ("张伟", "章伟", "one slip"),
        ("Иван Петров", "Otto Berg", "different"),
        ("Bill Smith", "William Smith", "nickname"),
        ("Joe", "Joseph", "nickname"),
        ("Peggy", "Margaret", "nickname"),
        ("Bill Smith", "William Jones", "different"),
        ("IBM", "International Business Machines Corp.", "initials"),
        ("B.B.C.", "British Broadcasting Corporation", "initials"),
        ("Bayerische Motoren Werke AG", "BMW AG", "initials"),
        ("GE Healthcare", "General Electric Healthcare", "initials"),
        ("Massachusetts Institute of Technology", "MIT", "initials"),
        ("IBN", "International Business Machines", "different"),
        ("Acme Intl Mfg", "Acme International Manufacturing Inc", "abbreviated"),
        ("Warner Bros.", "Warner Brothers", "abbreviated"),
        ("St. Mary Hosp", "Saint Mary Hospital", "abbreviated"),
        ("Fiat S.p.A.", "FIAT", "other legal form"),
        ("Akzo Nobel N.V.", "Akzo Nobel BV", "other legal form"),
        ("Ada", "Otto", "different"),
        ("unbekannt", "unbekannt", "missing"),
        ("Ada", " - ", "missing"),
    ],
    "code": [("NN16 9RF", "nn169rf", "same"), ("50667", "50676", "one slip"), ("50667", "81234", "different")],
    "address": [
        ("Hauptstraße 5a", "Haupt-Str.5 a", "same"),
        ("Kölner Strasse 7", "Koelner Str. 07", "same"),
        ("Goetheplatz 1", "Goethe Pl. 1", "same"),
        ("12 North Main Street", "12 N. Main St", "same"),
        ("5 Fifth Avenue", "5 5th Ave.", "same"),
        ("Bahnhofstr. 3", "Banhofstr. 3", "similar street"),
        ("Bahnhofstr. 3", "Bahnhofstr.", "number missing"),
        ("Bahnhofstr. 3", "Bahnhofstr. 31", "other number"),
        ("10115 Berlin, Hauptstr. 5", "10115 Berlin, Hauptstr. 88", "other number"),
        ("Hauptstr. 5 e, Berlin", "Hauptstraße 5e, Berlin", "same"),
        ("Flat A, 31 Lumi Road", "Flat B, 31 Lumi Road", "other unit"),
        ("Flat 6A, 20 Tavo Road", "Flat 6C, 20 Tavo Road", "other unit"),
        ("Flat 2, 9 Sarn Road", "Flat 9, 2 Sarn Road", "other unit"),
        ("2/9 Sarn Road", "9/2 Sarn Road", "other unit"),
        ("9 Sarn Rd #4-B", "9 Sarn Road, Suite 4-C", "other unit"),
        ("Hauptstr. 5, Whg. 3", "Hauptstr. 5 Wohnung 4", "other unit"),
        ("Flat E, 31 Lumi Road", "Flat N, 31 Lumi Road", "other unit"),
        ("Flat 2, 9 Sarn Road", "9 Sarn Rd, Apt. #2", "same"),
        ("Unit 6 A, 20 Tavo Road", "20 Tavo Road Apt 6a", "same"),
        ("#9 Sarn Road", "9 Sarn Road", "same"),
        ("Flat 2, 9 Sarn Road", "9 Sarn Road", "similar street"),
        ("Bahnhofstr. 3", "Lindenweg 8", "different"),
    ],
    "date 2d": [
        ("1999-12-31", "19991231", "same"),
        ("1999-03-04 00:00:00+00", "4.3.1999", "same"),
        ("31/12/1999", "12/31/1999", "same"),
        ("1999-12-31", "2000-01-02", "within tolerance"),
        ("1999-03-04", "1999-04-03", "day and month swapped"),
        ("1850-01-01", "1850-01-81", "one slip"),
        ("1999-03-04", "1961-11-25", "different"),
    ],
    "text": [
        ("The Red Fox!", "the red fox", "same"),
        ("fox red the", "the red fox", "alike from 90%"),
        ("red foxes", "red fox", "alike from 40%"),
        ("Phone KX-500", "phone kx500", "alike from 90%, same model number"),
        ("FS105", "FS-105NA", "alike from 60%, part of model number"),
        ("Mount VM400S", "Mount VM400B", "alike from 80%, other model number"),
        ("Painter 9.0", "Painter v 9", "alike from 90%, same numbers"),
        ("Rocky 2", "Rocky 3", "alike from 90%, other numbers"),
        ("red fox", "blue whale", "different"),
    ],
    "email": [
        ("Ada+shop@Example.org", "ada@example.org ", "same"),
        ("ada.berg@example.org", "adaberg@example.net", "same user"),
        ("info@example.org", "info@other.example", "different"),
    ],
    "phone": [
        ("+49 (0)221 1234567", "0221/123 45 67", "same"),
        ("+49 30 123456", "030 123456", "same"),
        ("310/246-1501", "+1 310-246-1501 ext. 4", "same"),
        ("+7 495 1234567", "8 (495) 123-45-67", "same"),
        ("001 800 FLOWERS", "(800) 356-9377", "same"),
        ("+44 20 79460000", "+33 20 79460000", "other prefix"),
        ("246-1501", "310-246-1501", "other prefix"),
        ("0171 1234567", "Fax 0151 1234567", "other prefix"),
        ("none", "1", "missing"),
    ],
    "number 2%": [
        ("$1,299.00", "1299", "same"),
        ("1.299,50 €", "1299.5", "same"),
        ("1.234.567", "ca. 1234567", "same"),
        ("-$5", "-5e0 EUR", "same"),
        ("100", "101", "within tolerance"),
        ("100", "110", "different"),
        ("many", "1", "missing"),
    ],
    "location 200m": [
        ("POINT (6.95 50.94)", "50.94, 6.95", "same"),
        ("POINT (6.95 50.94)", "POINT (6.951 50.941)", "within tolerance"),
        ("POINT (6.95 50.94)", "POINT (13.4 52.5)", "different"),
        ("Köln", "POINT (1 2)", "missing"),
    ],
    "exact": [("Köln ", "köln", "same"), ("Köln", "Koln", "different"), (" ", " ", "missing")],
}


def features(engine, match, given):
    return normalize_sql(engine, given, compared_fields(match))


@pytest.mark.parametrize("case", CASES)
def test_values_agree_at_the_expected_level(engine, case):
    match = Match(compare={"p": dict(zip(("kind", "tolerance"), case.split(), strict=False))})
    values = [value for *pair, _ in CASES[case] for value in pair]
    given = engine.load_arrow(pa.table({"record": [f"{n:03}" for n in range(len(values))], "f0_given": values}))
    matcher = Matcher(engine, "T", match, features(engine, match, f"SELECT *, 'm' AS mapping FROM {given}"))
    model = matcher.train()
    pairs = engine.materialize(f"SELECT n AS join_key_l, n + 1 AS join_key_r FROM range(0, {len(values)}, 2) t(n)")
    edges = matcher.edges_sql(matcher.scorer(model).score(pairs, model.weights))
    sides = f"JOIN {matcher.rows} a ON a.record = left_record JOIN {matcher.rows} b ON b.record = right_record"
    found = engine.rows(
        f"SELECT {evidence_sql(matcher.fields, 'e', 'a', 'b')} FROM ({edges}) e {sides} ORDER BY a.record"
    )
    levels = [", ".join(each["level"] for each in items) for (items,) in found]
    assert [(each["left_value"], each["right_value"]) for ([each, *_],) in found] == [row[:2] for row in CASES[case]]
    assert dict(zip(CASES[case], levels, strict=True)) == {row: row[2] for row in CASES[case]}


def test_the_cases_cover_every_kind():
    assert {case.split()[0] for case in CASES} == set(KINDS)


def matcher_of_every_kind(engine):
    """Of 150 records, the last 30 repeat the first 30."""
    match = Match(compare={case: dict(zip(("kind", "tolerance"), case.split(), strict=False)) for case in CASES})
    texts = {"date 2d": "(DATE '1950-01-01' + n::INTEGER * 97)::TEXT", "location 200m": "n / 2 || ', ' || n"}
    given = (f"{texts.get(case, 'hash(n)::TEXT')} AS f{number}_given" for number, case in enumerate(CASES))
    numbers = "SELECT i, i % 120 AS n FROM range(150) t(i)"
    rows = f"SELECT i::TEXT AS record, 'm' AS mapping, {', '.join(given)} FROM ({numbers})"
    return Matcher(engine, "T", match, features(engine, match, rows))


def test_every_kind_trains_and_blocks_together(engine):
    matcher = matcher_of_every_kind(engine)
    model = matcher.train()
    edges = matcher.score_edges(model, matcher.pairs_to_score(model, None))
    linked = f"SELECT abs(left_record::INT - right_record::INT) FROM ({edges}) WHERE weight > 3"
    assert (model.shortfall, engine.rows(linked)) == ("", [(120,)] * 30)


@pytest.mark.slow
@pytest.mark.parametrize(("term_frequencies", "min_weight"), [(True, None), (False, -20.0)])
def test_plain_sql_gives_exactly_the_scores_of_splink(engine, monkeypatch, term_frequencies, min_weight):
    matcher = matcher_of_every_kind(engine)
    model = matcher.train()
    weights = model.weights.model_copy(update={"term_frequencies": term_frequencies})
    pairs = engine.materialize("FROM range(150) a(join_key_l) JOIN range(150) b(join_key_r) ON join_key_l < join_key_r")

    def scores():
        return engine.rows(f"FROM {matcher.scorer(model).score(pairs, weights, min_weight)} ORDER BY l, r")

    by_sql = scores()
    monkeypatch.setattr("forge_dagster.ontology.matching.scoring.MIN_SPLINK_PAIRS", 0)
    assert len(by_sql) >= 30
    assert by_sql == scores()
