"""Ways by which a marked value, or the fact that there is one, could reach a role or a report."""

import pytest
from office import CompilingOnce, serving
from projects import Scratch

from forge_dagster import ForgeError
from forge_dagster.core.tables import InferredSchema
from forge_dagster.sql.column_lineage.queries import may_reveal_row_count

STAFF = {
    "forge.yaml": "name: t\nsources:\n  s: {path: 's/*.csv', key: id, columns: {salary: bigint}}\n",
    "s/1.csv": "id,salary,town\n1,73123,Bonn\n",
    "transforms/s.yaml": "markings: {salary: [secret]}",
    "transforms/bands.sql": "SELECT 73123 AS salary, 'B' AS band",
    "ontology/r.yaml": "role: low\nobjects: []\n",
}
SHOWING = [
    "SELECT salary FROM bands JOIN s USING (salary)",
    "SELECT salary FROM s JOIN bands USING (salary)",
    "SELECT salary FROM bands LEFT JOIN s USING (salary)",
    "SELECT salary FROM s RIGHT JOIN bands USING (salary)",
    "SELECT salary FROM bands NATURAL JOIN s",
    "SELECT salary FROM bands SEMI JOIN s USING (salary)",
    "SELECT bands.salary FROM bands JOIN s USING (salary)",
    "SELECT * EXCLUDE (band, id, town) FROM bands JOIN s USING (salary)",
    "SELECT b.salary FROM bands b JOIN s ON b.salary = s.salary",
    "SELECT b.salary FROM bands b JOIN s ON b.salary::TEXT = trim(s.salary::TEXT) OR b.band = s.town",
    "SELECT b.salary FROM bands b, s WHERE s.salary IS NOT DISTINCT FROM b.salary",
    "SELECT b.salary FROM bands b JOIN bands c ON b.salary = c.salary JOIN s ON c.salary = s.salary",
    "SELECT salary FROM bands WHERE salary IN (SELECT salary FROM s)",
    "SELECT salary FROM bands WHERE salary = (SELECT max(salary) FROM s)",
    "SELECT salary FROM bands b WHERE EXISTS (FROM s WHERE s.salary = b.salary)",
    "SELECT b.salary FROM bands b, LATERAL (SELECT id FROM s WHERE s.salary = b.salary)",
    "SELECT salary FROM bands WHERE EXISTS (FROM (SELECT salary AS x) a, (FROM s WHERE s.salary = a.x))",
    "SELECT salary FROM bands, (SELECT r.* FROM (SELECT salary AS x) a, (SELECT id FROM s WHERE s.salary = a.x) r)",
    "SELECT salary AS x FROM bands WHERE x IN (SELECT salary FROM s)",
    "SELECT b.salary FROM bands b JOIN s ON b.salary IN [s.salary]",
    "SELECT b.salary FROM bands b JOIN s ON coalesce(b.salary = s.salary, false)",
    "SELECT b.salary FROM bands b JOIN s ON NOT (b.salary <> s.salary)",
    "SELECT b.salary FROM bands b JOIN s ON b.salary::TEXT ILIKE s.salary::TEXT",
    "SELECT salary FROM bands b WHERE (SELECT count(*) FROM s WHERE s.salary = b.salary) > 0",
    "SELECT b.salary FROM bands b, s GROUP BY 1 HAVING b.salary = max(s.salary)",
    "SELECT b.salary FROM bands b, s QUALIFY b.salary = max(s.salary) OVER ()",
    "WITH j AS (SELECT salary, salary::TEXT AS k FROM bands) SELECT j.salary FROM j JOIN s ON k = s.salary::TEXT",
    "WITH j AS (FROM bands JOIN s USING (salary)) SELECT salary + 0 AS salary FROM j",
]
NOT_SHOWING = [
    "SELECT band FROM bands JOIN s USING (salary)",
    "SELECT b.salary FROM bands b JOIN s ON b.band <> s.town",
    "SELECT b.salary FROM bands b JOIN s ON NOT b.salary = s.salary + 1",
    "WITH j AS (SELECT band, salary::TEXT AS k FROM bands) SELECT band FROM j JOIN s ON k = s.salary::TEXT",
    "SELECT b.salary FROM bands b ANTI JOIN s ON b.salary = s.salary + 1",
    "SELECT salary FROM bands b WHERE NOT EXISTS (FROM s WHERE s.salary + 1 = b.salary)",
    "SELECT salary FROM bands WHERE salary NOT IN (SELECT salary + 1 FROM s)",
]


def test_a_column_that_must_equal_a_marked_one_is_masked_and_no_other(scratch):
    queries = {f"q{number}": query for number, query in enumerate([*SHOWING, *NOT_SHOWING])}
    scratch.write(STAFF).write({f"transforms/{name}.sql": query for name, query in queries.items()}).build()
    together = " UNION ALL ".join(f"SELECT '{name}', COLUMNS(*)::TEXT FROM {name}" for name in queries)
    seen = {queries[name]: value for name, value in scratch.rows(together, role="low")}
    assert len(seen) == len(queries)
    assert [query for query in queries.values() if seen[query] is None] == SHOWING


def test_a_marking_on_a_using_column_goes_up_to_both_tables(scratch):
    files = {"transforms/x.sql": SHOWING[0], "transforms/x.yaml": "markings: {salary: [secret]}"}
    project = scratch.write(STAFF | files).remove("transforms/s.yaml").project
    assert [project.lineage(column).markings for column in ("s.salary", "bands.salary")] == [["secret"]] * 2


FUNCTION = """
    from forge_dagster import ForgeError, transform

    @transform(reads=["s"])
    def {name}(s):
        raise {error}(f"Too much: {{s['salary'][0].as_py() * 100}}")
    """


def test_an_error_beside_marked_columns_tells_its_kind_and_place_alone(scratch):
    files = {
        "transforms/scaled.sql": "SELECT\n  (salary * 100)::INT * 100000::INT AS v FROM s",
        "transforms/sliced.sql": "SELECT\n  ('x' || salary)[:5]::INT AS v FROM s",
        "transforms/told.sql": "SELECT error('It is ' || salary // 10)::INT AS v FROM s",
        "transforms/whole_row.sql": "SELECT s::TEXT::INT AS v FROM s",
        "transforms/unrelated.sql": "SELECT town::INT AS v FROM s",
        "transforms/f.py": FUNCTION.format(name="f", error="ValueError"),
        "transforms/g.py": FUNCTION.format(name="g", error="ForgeError"),
        "transforms/parameters.yaml": "rate: 1",
        "transforms/h.py": FUNCTION.replace("(s)", "(s, parameters)").format(name="h", error="parameters.__getitem__"),
        "transforms/checked.sql": "FROM s",
        "transforms/checked.yaml": "expect: [{holds: '(salary * 100)::INT * salary::INT <> salary', name: fits}]",
    }
    build = scratch.write(STAFF | files).build(ok=False)
    assert build["scaled"].error.startswith("transforms/scaled.sql:1: Overflow")
    assert build["sliced"].error.startswith("transforms/sliced.sql:2: Conversion error")
    assert build["told"].error.startswith("transforms/told.sql:1: Invalid input")
    assert build["f"].error.startswith("transforms/f.py:5: ValueError.")
    assert "transforms/checked.yaml:1: Overflow" in build.check("checked", "fits").detail
    assert "Bonn" in build["unrelated"].error
    assert "7312" not in str(build.report.to_dict()["datasets"])

    assert "forge build scaled --unmask" in build["scaled"].error
    assert "7312300" in scratch.forge("build", "scaled", "--unmask", status=1).stderr
    assert "Too much: 7312300" in scratch.project.build("f", unmask=True).datasets[-1].error
    assert "7312" not in str([scratch.rows("SELECT error, reason FROM forge.runs"), scratch.status()])


def test_an_error_in_a_lookup_table_or_a_widened_source_shows_no_marked_value(scratch):
    files = {
        "1.jsonl": '{"n": 9007199254740993}\n',
        "transforms/s.yaml": "markings: {n: [secret]}",
        "transforms/pay.csv": "salary\n7312x\n",
        "transforms/pay.yaml": "markings: {salary: [secret]}\ncolumns: {salary: int}",
    }
    said = scratch.source("path: '*.jsonl'", files).errors()
    assert [("pay.csv:2" in each, "7312" in each) for each in said] == [(True, False)]
    scratch.write({"transforms/pay.csv": "salary\n1\n"}).build()
    assert "900719" not in scratch.write({"2.jsonl": '{"n": 1.5}\n'}).build(ok=False)["s"].error


def test_a_backward_that_fails_on_a_marked_value_tells_a_role_nothing(scratch):
    ontology = """
        {object: P, key: id, properties: {id: {type: text}, town: {type: integer, markings: secret}}}
        ---
        {mapping: m, object: P, reads: s, key: id, properties: {id: id, town: salary}}
        ---
        {role: low, objects: [P@1]}
        """
    scratch.write(STAFF | {"ontology/r.yaml": ontology}).build()
    scratch.edit("ontology/r.yaml", "type: integer", "type: text")
    scratch.write(
        {"ontology/m.yaml": "{migration: P, to: 2, forward: {town: town::TEXT}, backward: {town: town::INT}}"}
    )
    scratch.edit("ontology/r.yaml", "town: salary", 'town: {sql: "if(salary > 1, salary::TEXT, town)"}').build()
    scratch.write({"s/2.csv": "id,salary,town\n2,1,Zwickau\n"}).build()
    with pytest.raises(ForgeError, match="Zwickau"):
        scratch.rows('FROM objects."P@1"')
    assert scratch.rows("FROM objects.P ORDER BY id", role="low") == [("1", None), ("2", None)]


CUSTOMERS = {
    "forge.yaml": "name: t\nsources:\n  letters: {path: letters.csv}\n  crm: {path: crm.csv, mode: snapshot}\n",
    "letters.csv": "customer,sent\nC1,first\nC1,second\nC1,third\n",
    "crm.csv": "number,town,illness,doctor,rating\nC1,Bonn,flu,D1,AAA\nC2,Bonn,,,\n",
    "transforms/counts.sql": "SELECT customer, count(*) AS n FROM letters GROUP BY 1",
    "transforms/doctors.csv": "code\nD1\n",
    "ontology/c.yaml": """
        object: Customer
        key: number
        properties:
          number: {type: text}
          town: {type: text}
          dunnings: {type: integer, markings: [finance]}
          illness: {type: text, pattern: '[a-z]+', markings: [health]}
          doctor: {type: reference, to: Doctor, markings: [health]}
        ---
        {mapping: counts, object: Customer, reads: counts, key: customer, properties: {number: customer, dunnings: n}}
        ---
        {mapping: crm, object: Customer, reads: crm, key: number,
         properties: {number: number, town: town, illness: illness, doctor: doctor}}
        ---
        {object: Doctor, key: code, properties: {code: {type: text}}}
        ---
        {mapping: doctors, object: Doctor, reads: doctors, key: code, properties: {code: code}}
        ---
        {link: treats, between: [Doctor, Customer], cardinality: one_to_many, via: Customer.doctor}
        ---
        {role: low, objects: [Customer@1, Doctor@1]}
        """,
}


@pytest.fixture(scope="module")
def customers(tmp_path_factory):
    """C1 has a value for each masked property, an earlier one and a refused one. C2 has none. Version 2 adds rating."""
    scratch = Scratch(tmp_path_factory.mktemp("customers")).write(CUSTOMERS)
    scratch.build()
    scratch.edit("ontology/c.yaml", "  town: {type: text}", "  town: {type: text}\n  rating: {type: text}")
    scratch.edit("ontology/c.yaml", "town: town,", "town: town, rating: rating,").edit("crm.csv", "flu", "cold").build()
    scratch.edit("crm.csv", "cold", "C0LD").build()
    return CompilingOnce(scratch.root)


@pytest.mark.parametrize("name", ["dunnings", "illness", "rating"])
def test_the_trace_of_a_masked_property_lists_no_rows(customers, name):
    assert customers.project.trace("Customer", "C1", name).origins
    found = customers.project.trace("Customer", "C1", name, role="low")
    assert (found.value, found.origins, found.counts, found.path, found.exact) == ("***", [], {}, [], False)
    assert found.notes == customers.project.trace("Customer", "C2", name, role="low").notes


def test_the_trace_of_another_property_ends_before_a_masked_count(customers):
    assert customers.project.trace("Customer", "C1", "number").counts["letters"] == 3
    found = customers.project.trace("Customer", "C1", "number", role="low")
    assert (found.counts, max(step["rows"] for step in found.path)) == ({}, 1)
    assert "ends at counts" in found.notes[0]


@pytest.mark.parametrize(
    ("query", "counts"),
    [
        ("SELECT a, sum(if(b > 0, 1, 0)) AS n FROM t GROUP BY a", True),
        ("SELECT a, n + 1 AS n FROM (SELECT a, row_number() OVER (PARTITION BY a) AS n FROM t)", True),
        ("FROM t PIVOT (count(*) FOR b IN (1 AS n) GROUP BY a)", True),
        ("SELECT a, max(b) AS n, count(*) AS other FROM t GROUP BY a", False),
        ("SELECT a, b AS n FROM t", False),
    ],
)
def test_which_columns_may_be_counts(engine, query, counts):
    assert may_reveal_row_count(engine, query, {"t": InferredSchema({"a": "INTEGER", "b": "INTEGER"})}, ["n"]) == counts


def test_an_object_looks_the_same_with_and_without_masked_values(customers):
    def shown(key):
        report = vars(customers.project.show("Customer", key, role="low"))
        return str(report | {"valid_at": None, "known_at": None}).replace(key, "KEY").replace("counts:", "crm:")

    assert shown("C1") == shown("C2")
    assert "'illness', 'value': '***'" in shown("C2")


def test_no_table_tells_who_has_a_masked_value(customers):
    for query in (
        "SELECT object FROM statements.Customer WHERE property IN ('illness', 'rating', 'dunnings')",
        "SELECT to_key FROM links.treats",
        "SELECT record FROM forge.rejects WHERE record IS NOT NULL",
    ):
        assert customers.rows(query), query
        assert not customers.rows(query, role="low"), query


def test_the_pages_show_neither_a_later_property_nor_who_has_a_masked_one(customers):
    with serving(customers, "low") as client:
        assert "AAA" not in client.get("/trace/Customer", key="C1", property="town").text
        assert "may not see rating" in client.get("/trace/Customer", key="C1", property="rating").text
        masks = [client.get("/object/Customer", key=key).text.count("masked") for key in ("C1", "C2")]
    assert masks == [4, 4]
