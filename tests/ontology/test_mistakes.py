import pytest
from things import declare

from forge_dagster.core.errors import ErrorCode, ForgeError

ONTOLOGY = """
    object: Site
    key: code
    properties: {code: {type: text}}
    ---
    {mapping: list, object: Site, reads: s, key: id, properties: {code: id}}
    ---
    object: Machine
    key: number
    properties:
      number: {type: integer}
      mass: {type: number, unit: kg, resolve: {leading: [erp]}}
      state: {type: enum, values: [running, stopped]}
      site: {type: reference, to: Site}
      a: {type: text, derived: upper(b)}
      b: {type: text, derived: "list_transform([state], lambda a: a)[1]"}
    rules: {heavy: mass > 1}
    ---
    {link: hosts, between: [Site, Machine], cardinality: one_to_many, via: Machine.site}
    ---
    mapping: erp
    object: Machine
    reads: s
    key: id
    valid_from: v
    properties:
      number: id
      mass: {column: v, unit: lb}
      state: {column: v, values: {R: running}}
      site: {column: v, keyed_by: list}
    """


@pytest.fixture
def plant(scratch):
    return declare(scratch, ONTOLOGY, s="id,v")


def test_the_ontology_is_valid_and_builds_without_rows(plant):
    assert plant.project.check() == ()
    plant.build()
    assert [plant.rows(f"FROM {name}") for name in ("objects.Machine", "links.hosts", "statements.Site")] == [[]] * 3


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("unit: lb", "unit: m", 27, "m cannot be converted to kg: their dimensions are [length] and [mass]"),
        ("unit: lb", "unit: USD", 27, "cannot be converted"),
        ("unit: lb", "unit: pund", 27, 'is not a unit. Did you mean "pound"?'),
        ("unit: lb", "unit: '9**9**9'", 27, "is not a unit"),
        ("unit: lb", "unit: kg/", 27, "is not a unit"),
        ("unit: kg, ", "", 27, "mass has no unit to convert to"),
        ("unit: lb", "timezone: UTC", 27, "timezone is for a timestamp"),
        ("unit: lb", "timezone: Europe/Bonn", 27, "is not a time zone"),
        ("unit: kg", "unit: kg, min: light", 11, '"light" is not a valid number'),
        ("unit: kg", "unit: kg, pattern: x", 11, "pattern does not apply to number"),
        ("[erp]", "[epr]", 11, 'Machine has no mapping "epr". Did you mean "erp"?'),
        ("{leading: [erp]}", "lastest", 11, 'Did you mean "latest"?'),
        (", values: [running, stopped]", "", 12, "An enum needs its values"),
        ("R: running", "R: runing", 28, 'Did you mean "running"?'),
        ("keyed_by: list", "keyed_by: lst", 29, 'Site has no mapping "lst"'),
        ("column: v, keyed_by", "column: [v, id], keyed_by", 29, "have the key id"),
        ("upper(b)", "upper(c)", 14, 'Machine has no column "c"'),
        ("upper(b)", "now()::TEXT", 14, "depends on the clock"),
        ("[state]", "[a]", 14, "form a cycle: a -> b -> a"),
        ("mass > 1", "mass + 1", 16, "a condition is true or false"),
        ("[Site, Machine]", "[Machine, Site]", 18, "Write between: [Site, Machine]"),
        ("[Site, Machine]", "[Sight, Machine]", 18, 'There is no object type "Sight"'),
        ("Machine.site", "Machine.state", 18, "is no reference to Site"),
        (", via: Machine.site", "", 18, "names its reference"),
        ("number: id", "number: id\n  a: v", 27, "a is derived"),
        ("  number: id\n", "", 25, 'needs "number"'),
        ("number: id", "numbr: id", 26, 'Did you mean "number"?'),
        ("valid_from: v", "valid_from: w", 24, 's has no column "w"'),
        ("key: number", "key: site", 8, "A reference cannot be the key"),
        ("{code: {type: text}}", "{code: {type: text}, x: {type: text, required: true}}", 3, "no mapping gives it"),
        ("{code: {type: text}}", "{code: {type: text, pattern: '('}}", 3, "not a regular expression"),
        ("{code: {type: text}}", "{code: {type: txt}}", 3, 'Did you mean "text"?'),
        ("reads: s\n", "reads: links.hosts\n", 18, "cycle"),
    ],
)
def test_a_mistake_is_reported_once_with_its_line(plant, old, new, line, message):
    [error] = plant.edit("ontology/t.yaml", old, new).errors()
    assert message in error
    assert error.startswith(f"ontology/t.yaml:{line}: ")


@pytest.mark.parametrize(
    ("old", "new", "code", "fields"),
    [
        ("number: id", "numbr: id", ErrorCode.UNKNOWN_NAME, {"type": "Machine", "property": "numbr"}),
        ("unit: lb", "timezone: UTC", ErrorCode.INVALID_SETTING, {"property": "mass", "setting": "timezone"}),
        ("[state]", "[a]", ErrorCode.CYCLE, {"type": "Machine", "property": "a"}),
    ],
)
def test_a_mistake_has_a_code_and_names_what_it_is_about(plant, old, new, code, fields):
    with pytest.raises(ForgeError) as raised:
        plant.edit("ontology/t.yaml", old, new).project.check()
    assert [(problem.code, problem.fields) for problem in raised.value.problems] == [(code, fields)]


def test_a_logarithmic_unit_is_refused(plant):
    plant.edit("ontology/t.yaml", "unit: kg", "unit: W").edit("ontology/t.yaml", "unit: lb", "unit: dBm")
    assert "Convert with sql" in plant.errors()[0]


def test_a_transform_cannot_read_objects_at_another_time(plant):
    plant.write({"transforms/x.sql": "FROM objects.Site(valid_at := '2024-01-01')"})
    assert "A transform reads objects and links as they hold now" in plant.errors()[0]


RIVALS = """
    object: Customer
    key: number
    properties:
      number: {type: text}
      city: {type: text}
      note: {type: text}
    ---
    {mapping: master, object: Customer, reads: master, key: id, properties: {number: id, city: city, note: id}}
    ---
    {mapping: moves, object: Customer, reads: moves, key: id, valid_from: since, properties: {number: id, city: city}}
    ---
    {mapping: shop, object: Customer, reads: master, key: id, properties: {number: id}}
    """
CITY = "city: {type: text}"


def build_sources_of_rivals(scratch):
    declare(scratch, RIVALS, master="id,city 1,Bonn", moves="id,since,city 1,2024-05-01,Jena").build("master", "moves")


@pytest.fixture
def rivals(built):
    return built(build_sources_of_rivals)


def changed(project, edits):
    for old, new in edits.items():
        project.edit("ontology/t.yaml", old, new)
    return project


def resolving(rule):
    return {CITY: f"city: {{type: text, resolve: {rule}}}"}


def with_quality(master, moves):
    return resolving("quality") | {
        "master, o": f"master, quality: {master}, o",
        "moves, o": f"moves, quality: {moves}, o",
    }


@pytest.mark.parametrize(
    ("edits", "advice"),
    [
        ({}, "resolve: {leading: [moves]}"),
        (resolving("latest"), "resolve: {leading: [moves]}"),
        (resolving("{leading: [shop]}"), "resolve: {leading: [shop, moves]}"),
        (with_quality(1, 1.0), "different values of quality"),
        (with_quality("id", "id"), "where their qualities are equal"),
        (with_quality("id", 1), "each a fixed number"),
        (with_quality(1, "{sql: id::INT * 1}"), "each a fixed number"),
        (with_quality("{column: id, values: {'1': '5'}}", 5), "each a fixed number"),
        (with_quality("null", "{sql: 'nullif(id::INT, 1)'}"), "each a fixed number"),
    ],
)
def test_an_undated_mapping_that_beats_dated_corrections_is_warned_of(rivals, edits, advice):
    [warning] = map(str, changed(rivals, edits).project.check())
    assert warning.startswith("ontology/t.yaml:5: Customer.city takes the latest value of dated mappings (moves) and")
    assert "Add valid_from to master" in warning
    assert advice in warning
    rivals.build()
    assert rivals.value("SELECT city FROM objects.Customer") == "Bonn"


@pytest.mark.parametrize(
    ("edits", "cities"),
    [
        (resolving("{leading: [moves]}"), ["Jena"]),
        (resolving("{leading: [master]}"), ["Bonn"]),
        (with_quality(1, 2), ["Jena"]),
        (with_quality(-2, -1), ["Jena"]),
        (with_quality("null", 0), ["Jena"]),
        (with_quality("{column: id, values: {'1': '5'}}", 6), ["Jena"]),
        ({"master, o": """master, valid_from: {sql: "DATE '2020-01-01'"}, o"""}, ["Jena"]),
        ({"valid_from: since, ": ""}, ["Bonn"]),
        ({"{number: id, city: city, note": "{city: city, note"}, ["Bonn", "Jena"]),
    ],
)
def test_there_is_no_such_warning_where_arrival_and_valid_time_never_compete(rivals, edits, cities):
    assert changed(rivals, edits).project.check() == ()
    rivals.build()
    assert rivals.value("SELECT list(city ORDER BY city) FROM objects.Customer") == cities
