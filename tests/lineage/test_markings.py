import pytest
from office import CompilingOnce
from things import declare, deliver

from forge_dagster import ForgeError
from forge_dagster.core.quoting import table_ident
from forge_dagster.lineage.impact import column_lineage, find_columns

PEOPLE = """
    object: Person
    key: number
    properties:
      number: {type: text}
      name: {type: text, pattern: '[A-Za-z ]+', markings: [personal]}
      town: {type: text}
      initial: {type: text, derived: 'left(name, 4)'}
      known: {type: boolean, derived: name IS NOT NULL, unmark: [personal]}
      doctor: {type: reference, to: Doctor, markings: [health]}
    rules: {no_test: name <> 'Zelda Test'}
    identity:
      match: {compare: {name: name, town: exact}, link_above: 0.9999, never_below: 0.001}
    ---
    {object: Doctor, key: code, properties: {code: {type: text}}}
    ---
    {link: treats, between: [Doctor, Person], cardinality: one_to_many, via: Person.doctor}
    ---
    mapping: crm
    object: Person
    reads: joined
    key: id
    properties: {number: id, name: name, town: town, doctor: doctor}
    ---
    {mapping: m, object: Doctor, reads: doctors, key: code, properties: {code: code}}
    ---
    {action: rename, object: Person@1, parameters: {name: text}, set: {name: $name}}
    ---
    {role: analyst, objects: [Person@1]}
    ---
    {role: clerk, objects: [Person@1, Doctor@1], markings: [personal]}
    """
CRM = (
    "id,first,last,town,doctor 1,Zelda,Fitz,Bonn,Quincy 1,Zelda,Fitz,Bonn,Quack 2,Zelda,Fits,Bonn, "
    "3,Zelda,99,Kiel, 4,Zelda,Test,Ulm,"
)


def declare_people(scratch):
    return declare(scratch, PEOPLE, crm=CRM, doctors="code D1").write(
        {
            "transforms/joined.sql": "SELECT id, first || ' ' || last AS name, town, doctor FROM crm",
            "transforms/sibling.sql": "SELECT upper(first) AS loud, town FROM crm WHERE last <> ''",
            "transforms/below.sql": "SELECT 'Hi ' || name AS greeting, town, length(name) AS size FROM objects.Person",
            "transforms/below.yaml": "unmark: {size: [personal]}",
        }
    )


def build_people(scratch):
    declare_people(scratch).build()


@pytest.fixture
def people(scratch):
    return declare_people(scratch)


def leaks(value):
    return [word for word in ("zeld", "fit", "quincy", "quack") if word in str(value).lower()]


def rows_as_text(scratch, tables, **options):
    """All rows of several tables, by table. One query reads them all, so a role's masks are worked out only once."""
    selects = (f"SELECT '{name}', t::TEXT FROM {table_ident(name)} t" for name in tables)
    rows = scratch.rows(" UNION ALL ".join(selects), **options)
    return {name: [text for table, text in rows if table == name] for name in tables}


def test_a_marking_goes_up_to_what_feeds_a_field_and_down_to_what_is_made_from_it(built_once):
    lineage = built_once(build_people).project._workspace.compile().lineage

    def marked(*columns):
        return [column_lineage(lineage, find_columns(lineage, column)).markings for column in columns]

    assert marked("crm.first", "raw.crm.last", "sibling.loud", "below.greeting", "Person.initial") == [["personal"]] * 5
    assert marked("crm.town", "sibling.town", "below.town", "below.size", "Person.known") == [[]] * 5
    assert marked("links.treats.from_key", "doctors.code") == [["health"], []]


def test_a_role_sees_no_marked_value_in_any_table(built):
    people = built(build_people)
    people.project.act("rename", 2, {"name": "Zelda Fitzroy"}, reason="Zelda married")
    people.build()
    tables = [name for (name,) in people.rows("SHOW TABLES", role="analyst")]
    telling = [name for name, rows in rows_as_text(people, tables).items() if leaks(rows)]
    reports = {f"forge.{name}" for name in ("rejects", "conflicts", "reviews", "decisions")}
    assert set(telling) >= {"raw.crm", "below", "objects.Person@1", "statements.Person", *reports}
    for name, rows in rows_as_text(people, telling, role="analyst").items():
        assert rows, name
        assert not leaks(rows), name
    assert people.rows("SELECT town, known FROM objects.Person WHERE number = '1'", role="analyst") == [("Bonn", True)]
    assert people.rows("SELECT name, doctor FROM objects.Person WHERE number = '1'", role="clerk") == [
        ("Zelda Fitz", None)
    ]


def test_no_filter_join_or_file_reveals_a_masked_value(built_once):
    people = CompilingOnce(built_once(build_people).root)
    for sql in (
        "FROM objects.Person WHERE name LIKE 'Z%'",
        "FROM objects.Person(valid_at := '2020-01-01') JOIN (VALUES ('Zelda Fitz')) v(name) USING (name)",
        "FROM statements.Person WHERE value = 'Zelda Fitz'",
    ):
        assert people.rows(sql)
        assert not people.rows(sql, role="analyst")
    files = f"{people.root}/.forge/warehouse/raw/crm/data/*.parquet"
    for sql, said in {
        f"FROM read_parquet('{files}')": "cannot call read_parquet",
        f"FROM '{files}'": "There is no table",
        f"SUMMARIZE '{files}'": "There is no table|describe only",
        f"FROM objects.Person(valid_at := (SELECT min(first) FROM '{files}'))": "A time cannot come from",
        "FROM objects.Doctor": "may not read objects.Doctor",
        "FROM links.treats": "may not read links.treats",
        "FROM statements.Doctor": "may not read",
    }.items():
        with pytest.raises(ForgeError, match=said):
            people.rows(sql, role="analyst")
    with pytest.raises(ForgeError, match='Did you mean "analyst"'):
        people.rows("FROM crm", role="analist")


@pytest.mark.slow
def test_masks_go_by_todays_markings_and_by_the_code_that_built_the_rows(people):
    people.edit("ontology/t.yaml", ", markings: [personal]}\n  town", "}\n  town")
    first = people.build().report.run
    people.edit("ontology/t.yaml", "[A-Za-z ]+'}", "[A-Za-z ]+', markings: [personal]}")
    people.write({"transforms/sibling.sql": "SELECT 'nobody' AS loud, town FROM crm"})
    assert not leaks(people.rows("FROM sibling", role="analyst"))
    people.build()
    assert people.value("SELECT min(loud) FROM sibling", role="analyst") == "nobody"
    tables = ("sibling", "objects.Person", "statements.Person")
    assert not leaks(rows_as_text(people, tables, role="analyst", known_at=first))


def test_a_marked_key_hides_the_names_of_objects_and_records(scratch):
    ontology = """
        {object: P, key: mail, properties: {mail: {type: text, markings: personal}, pal: {type: reference, to: P}}}
        ---
        {mapping: m, object: P, reads: s, key: mail, properties: {mail: mail, pal: pal}}
        ---
        {role: r, objects: [P@1]}
        """
    build = declare(scratch, ontology, s="mail,pal zelda,fitz zelda,quack").build()
    assert not leaks(build.report.to_dict())
    tables = ("s", "objects.P", "identity.P", "statements.P", "forge.conflicts")
    assert all(map(leaks, rows_as_text(scratch, tables).values()))
    assert not leaks(rows_as_text(scratch, tables, role="r"))


def test_samples_are_masked_unless_the_project_says_otherwise(people):
    people.write({"transforms/sibling.yaml": "expect: [{matches: {column: loud, pattern: x}, severity: warn}]"})
    build = people.build()
    assert not leaks(build.report.to_dict())
    assert build.check("sibling", "matches_loud").sample[0] == {"loud": "***", "town": "Bonn"}
    assert build.check("objects.Person", "valid_crm").sample[0]["record"] == "crm:3"
    people.edit("forge.yaml", "name: t", "name: t\nunmasked_in_reports: [personal]")
    assert people.build().check("sibling", "matches_loud").sample[0]["loud"] == "ZELDA"
    people.edit("forge.yaml", "unmasked_in_reports: [personal]", "")
    assert not leaks(people.build().report.to_dict())


def test_errors_show_no_marked_value(people):
    function = """
        import pyarrow as pa
        from forge_dagster import transform

        @transform(reads=["crm"])
        def broken(crm: pa.Table) -> pa.Table:
            raise ValueError(f"Who is {crm['first'][0]}?")
        """
    people.write({"transforms/cast.sql": "SELECT reverse(loud)::INT AS n FROM sibling", "transforms/f.py": function})
    people.edit("forge.yaml", "crm.csv, mode: snapshot", "crm.csv, mode: snapshot, columns: {last: text}")
    build = people.build(ok=False)
    assert build["cast"].error.startswith("transforms/cast.sql:1: Conversion error")
    assert build["broken"].error.startswith("transforms/f.py:6: ValueError. The rest may quote marked values")
    assert "zeld" not in str(build.report.to_dict()).lower()
    assert "adlez" not in build["cast"].error.lower()
    people.edit("forge.yaml", "last: text", "last: integer")
    error = deliver(people, crm=CRM + " 5,A,B,C,").build(ok=False)["crm"].error
    assert 'The value in column "last"' in error
    assert not leaks(error)


def test_a_marking_that_protects_nothing_is_reported(people):
    people.edit("ontology/t.yaml", "Doctor@1], markings: [personal]", "Doctor@1], markings: [personell]")
    assert any(
        'Nothing is marked "personell". Did you mean "personal"?' in str(each) for each in people.project.check()
    )
    people.write({"transforms/sibling.yaml": "markings: {lout: [x]}"})
    assert people.errors() == ['transforms/sibling.yaml:1: sibling has no column "lout". Did you mean "loud"?']


def test_what_a_marked_value_was_copied_into_or_came_from_stays_masked(scratch):
    ontology = """
        object: P
        key: k
        properties: {k: {type: text}, town: {type: text}, mail: {type: text, markings: personal}}
        ---
        {mapping: m, object: P, reads: s, key: k, properties: {k: k, town: town, mail: mail}}
        ---
        {role: r, objects: [P@1]}
        """
    action = "{action: a, object: P@1, when: $n = 1 OR mail::INT > 0, parameters: {n: integer}, set: {town: mail}}"
    declare(scratch, ontology, s="k,town,mail 1,Bonn,zelda").write({"ontology/a.yaml": action}).build()
    with pytest.raises(ForgeError) as raised:
        scratch.project.act("a", 1, {"n": 2})
    assert not leaks(raised.value)
    scratch.edit("ontology/a.yaml", " OR mail::INT > 0", "").project.act("a", 1, {"n": 1})
    scratch.remove("ontology/a.yaml").edit("ontology/t.yaml", ", mail: mail}", "}").build()
    tables = ("objects.P", "statements.P", "s", "raw.s")
    assert all(map(leaks, rows_as_text(scratch, tables).values()))
    assert not leaks(rows_as_text(scratch, tables, role="r"))
    assert scratch.rows("SELECT town FROM s", role="r") == [("Bonn",)]
    scratch.write({"transforms/s.yaml": "unmark: {mail: personal}"})
    assert scratch.value("SELECT mail FROM raw.s", role="r") == "zelda"


def test_neither_an_echo_nor_a_missing_header_shows_a_marked_value(built):
    people = built(build_people)
    people.write({"transforms/day.sql": "SELECT strptime(left(first, 4), '%Y') AS day FROM crm"})
    assert not leaks(people.build(ok=False)["day"].error)
    assert not leaks(deliver(people, crm="1,Zelda,Fitz,Bonn,x 2,A,B,C,y").build(ok=False)["crm"].error)


def test_a_role_sees_no_marked_file_name_in_the_reasons_of_runs(scratch):
    files = {
        "zelda.csv": "id\n1\n",
        "transforms/who.sql": "SELECT _file AS name FROM raw.s",
        "transforms/who.yaml": "markings: {name: [personal]}",
        "ontology/roles.yaml": "role: guest",
    }
    scratch.source("path: '*.csv'", files).build()
    for table in ("forge.runs", "forge.deliveries"):
        assert "zelda" in str(scratch.rows(f"FROM {table}"))
        assert "zelda" not in str(scratch.rows(f"FROM {table}", role="guest"))
