"""Lists, filters, downloads and search, below any interface."""

import unicodedata
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import load_workbook

from forge_dagster.core.errors import AccessDeniedError, InvalidError
from forge_dagster.core.quoting import literal
from forge_dagster.ontology.matching.normalization import fold_words
from forge_dagster.services.objects.listing import ObjectQuery, export_objects, list_objects
from forge_dagster.services.objects.search import search_objects
from forge_dagster.services.objects.terms import Term
from forge_dagster.services.pages import Paging
from forge_dagster.services.session import open_session
from forge_dagster.sql.engine import Engine
from forge_dagster.store.warehouse.base import Warehouse

CRM = """no,name,email,city,credit,since
001,Björn Müller,b@x.org,Köln,10.50,2024-03-31
002,Özlem O'Neil,o@x.org,=1+1,,2023-01-01
003,Zoe Gießkanne,z@x.org,,7.00,
"""
PROJECT = {
    "forge.yaml": """
        name: t
        sources: {crm: {path: crm.csv, mode: snapshot}, web: {path: web.csv, mode: snapshot}}
        """,
    "crm.csv": CRM.replace("Köln", "Aachen") + "004,Lea Left,l@x.org,Ulm,1.00,\n",
    "web.csv": "id,name,email\n1,Bjarne Miller,b@x.org\n",
    "ontology/c.yaml": """
        object: C
        key: no
        properties:
          no: {type: text}
          name: {type: text, markings: [personal], resolve: {leading: [crm]}}
          email: {type: text, markings: [personal]}
          city: {type: text}
          credit: {type: number, scale: 2}
          since: {type: date}
        identity: {keys: [email]}
        ---
        {mapping: crm, object: C, reads: crm, key: no,
         properties: {no: no, name: name, email: email, city: city, credit: credit, since: since}}
        ---
        {mapping: web, object: C, reads: web, key: id, properties: {name: name, email: email}}
        ---
        {role: analyst, objects: [C@1]}
        """,
}


def customers(scratch):
    """001 has moved from Aachen, and 004 has left."""
    scratch.write(PROJECT).build()
    scratch.write({"crm.csv": CRM}).build()


@pytest.fixture(scope="module")
def session(built_once):
    with open_session(built_once(customers).project._workspace, None) as session:
        yield session


@pytest.fixture(scope="module")
def analyst(built_once):
    with open_session(built_once(customers).project._workspace, "analyst") as session:
        yield session


def keys(session, **query):
    return [item["key"] for item in list_objects(session, "C", ObjectQuery(**query), Paging()).items]


def hits(session, text):
    found = search_objects(session, "C", text, Paging()).items
    return [(hit.key, *(f"{each.kind} {each.property}: {each.value}" for each in hit.matches)) for hit in found]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        *((text, "001") for text in ("Muller", "MUELLER", unicodedata.normalize("NFD", "Müller"), "Müller,Björn")),
        *((text, "001") for text in ("koeln bjorn", "2024-03-31", "31.3.2024", "b@x.org")),
        ("Giesskanne", "003"),
        ("oneil", "002"),
        ("=", "002"),
    ],
)
def test_words_are_folded_as_matching_folds_them(session, text, key):
    assert keys(session, text=text) == [hit[0] for hit in hits(session, text)] == [key]


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("müller", [("001", "current name: Björn Müller")]),
        ("web:1", [("001", "old key no: web:1")]),
        ("crm:003", [("003", "record None: crm:003")]),
        ("miller", [("001", "losing name: Bjarne Miller")]),
        ("aachen muller", [("001", "current name: Björn Müller", "former city: Aachen")]),
        ("lea left", [("004", "former name: Lea Left")]),
        ("aachen zoe", []),
        ("web", []),
    ],
)
def test_a_search_says_which_value_matched_and_whether_it_holds(session, text, found):
    assert hits(session, text) == found


def test_an_object_that_has_left_is_found_but_not_listed(session):
    [hit] = search_objects(session, "C", "Ulm", Paging()).items
    assert (hit.key, hit.exists, keys(session, text="Ulm")) == ("004", False, [])


@pytest.fixture(scope="module")
def bare_engine(tmp_path_factory):
    with Engine(Warehouse(tmp_path_factory.mktemp("engine"))) as engine:
        yield engine


TEXTS = st.text("aeousAÜüßøæ'\u2019\u0308 -1", max_size=8)


@settings(max_examples=60)
@given(st.lists(TEXTS, min_size=20, max_size=20), TEXTS.map(lambda text: text[:3]))
def test_the_cheap_test_rules_out_no_text_that_contains_the_folded_term(bare_engine, texts, typed):
    term = Term.of(bare_engine, typed)
    folded = f"contains({fold_words('text')}, {literal(term.folded)}::TEXT) OR contains(text, {literal(typed)})"
    rows = f"FROM unnest({literal([*texts, *(text + typed for text in texts)])}) t(text) WHERE ({folded})"
    assert not bare_engine.exists(
        f"{rows} AND ({term.may_occur_sql('text')} AND {term.occurs_sql('text')}) IS NOT TRUE"
    )


@pytest.mark.parametrize(
    ("where", "found"),
    [
        ({}, "123"),
        ({"city": {"eq": "Köln"}}, "1"),
        ({"city": {"ne": "Köln"}}, "23"),
        ({"not": {"credit": {"gt": 8}}}, "23"),
        ({"credit": {"gte": "7", "lt": 10.5}}, "3"),
        ({"since": {"lte": date(2023, 1, 1)}}, "2"),
        ({"no": {"in": ["001", "3", "002"]}}, "12"),
        ({"credit": {"in": []}}, ""),
        ({"CITY": {"contains": "koel"}}, "1"),
        (
            {
                "or": [
                    {"city": {"is_null": True}},
                    {"and": [{"credit": {"is_null": False}}, {"since": {"is_null": False}}]},
                ]
            },
            "13",
        ),
        ({"or": []}, ""),
        ({"city": {"eq": "' OR 'a' = 'a"}}, ""),
    ],
)
def test_filters(session, where, found):
    assert keys(session, where=where) == [f"00{number}" for number in found]


def nested(depth):
    return {"not": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ({"where": {"cty": {"eq": "x"}}}, 'Did you mean "city"'),
        ({"where": {"city": "Köln"}}, "no valid operator"),
        ({"where": {"city": {"like": "K%"}}}, "no valid operator"),
        ({"where": {"city": {"eq": None}}}, "use is_null"),
        ({"where": {"city": {"in": "Köln"}}}, "takes a list"),
        ({"where": {"and": {}}}, "takes a list"),
        ({"where": {"since": {"gt": "soon"}}}, "no valid date"),
        ({"where": nested(50)}, "at most"),
        ({"where": {"no": {"in": ["x"] * 1001}}}, "at most"),
        ({"order_by": ["credit; --"]}, "has no property"),
        ({"order_by": "credit"}, "is a list"),
        ({"text": " ".join(map(str, range(21)))}, "at most 20 words"),
    ],
)
def test_a_wrong_query_says_what_is_wrong(session, query, said):
    with pytest.raises(InvalidError, match=said):
        keys(session, **query)


def test_order_and_pages(session):
    assert keys(session, order_by=["credit"]) == ["003", "001", "002"]
    assert keys(session, order_by=["-name"]) == ["003", "002", "001"]
    query = ObjectQuery(order_by=["-credit"], select=["credit"])
    page = list_objects(session, "C", query, Paging(2, 1))
    assert (page.items, page.total, page.last) == ([{"key": "003", "properties": {"credit": "7.00"}}], 3, 3)


def test_a_masked_property_is_not_found_filtered_sorted_or_downloaded(analyst, tmp_path):
    for text in ("müller", "miller", "lea", "b@x.org"):
        assert (keys(analyst, text=text), hits(analyst, text)) == ([], [])
    assert hits(analyst, "aachen") == [("001", "former city: Aachen")]
    masked = [{"where": {"not": {"name": {"is_null": True}}}}, {"order_by": ["-NAME"]}, {"select": ["email"]}]
    for query in masked:
        with pytest.raises(AccessDeniedError):
            keys(analyst, **query)
        with pytest.raises(AccessDeniedError):
            export_objects(analyst, "C", ObjectQuery(**query), "csv", tmp_path / "c.csv")
    export_objects(analyst, "C", ObjectQuery(), "csv", tmp_path / "c.csv")
    assert (tmp_path / "c.csv").read_text("utf-8-sig").splitlines()[0] == "no,city,credit,since"


def test_a_download_keeps_text_as_text(session, tmp_path, monkeypatch):
    query = ObjectQuery(select=["no", "city", "credit"], order_by=["-no"])
    export_objects(session, "C", query, "xlsx", tmp_path / "c.xlsx")
    _, _, second, first = load_workbook(tmp_path / "c.xlsx").active.rows
    assert [(cell.value, cell.data_type) for cell in (*second[:2], first[2])] == [
        ("002", "s"),
        ("=1+1", "s"),
        (10.5, "n"),
    ]
    export_objects(session, "C", query, "csv", tmp_path / "c.csv")
    assert (tmp_path / "c.csv").read_text("utf-8-sig").splitlines()[2] == "002,'=1+1,"
    monkeypatch.setattr("forge_dagster.services.objects.listing.MAX_WORKBOOK_ROWS", 2)
    with pytest.raises(InvalidError, match="choose CSV"):
        export_objects(session, "C", query, "xlsx", tmp_path / "c.xlsx")
