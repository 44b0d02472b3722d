import pytest

OBJECT = """
    object: Person
    key: number
    properties:
      number: {type: integer}
      name: {type: text, required: true}
    ---
    mapping: list
    object: Person
    reads: people
    key: [id]
    properties:
      number: id
      name: name
    """


def test_reports_every_mistake_at_once_and_none_of_their_consequences(shop):
    shop.edit("transforms/sales.sql", "amount", "amout").write(
        {
            "transforms/a.sql": "SELECT *\nFROM b",
            "transforms/b.sql": "SELECT *\nFROM c",
            "transforms/c.sql": "SELECT *\nFROM a",
            "transforms/d.sql": "SELECT 1\nFROM peple",
            "transforms/e.sql": "SELECT 1,\nFROM FROM",
            "transforms/f.sql": "FROM e",
            "transforms/f.yaml": "description: x\nexpcet: []",
            "transforms/towns.yaml": "key: [town\n",
        }
    )
    cycle, *others = shop.errors()
    assert ".sql:2: These form a cycle: " in cycle
    assert all(f"{one} -> {other}" in cycle for one, other in ("ba", "cb", "ac"))
    assert others == [
        'transforms/d.sql:2: There is no table "peple". Did you mean "people"?',
        'transforms/e.sql:2: This is not valid SQL: syntax error at or near "FROM". Check the syntax here.',
        'transforms/f.yaml:2: Unknown key "expcet". Did you mean "expect"?',
        'transforms/sales.sql:1: orders has no column "amout". Did you mean "amount"?',
        others[-1],
    ]
    assert others[-1].startswith("transforms/towns.yaml:1: This is not valid YAML")
    assert not (shop.root / ".forge").exists()


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("forge.yaml", "path: data/o", "paht: data/o", 'forge.yaml:4: Unknown key "paht". Did you mean "path"?'),
        (
            "forge.yaml",
            "snapshot",
            "snapshop",
            'forge.yaml:9: "snapshop" is not a valid mode. Did you mean "snapshot"?',
        ),
        ("forge.yaml", "customer: bigint", "customer: bigitn", 'forge.yaml:6: "bigitn" is not a type. Did you mean'),
        ("forge.yaml", "key: [id]", "key: [di]", 'forge.yaml:5: orders has no column "di"'),
        ("forge.yaml", "key: [id]", "deleted_when: id = 1", "deleted_when needs a key"),
        (
            "forge.yaml",
            "key: [id]",
            "key: [id]\n    deleted_when: staus = 'D'",
            'forge.yaml:6: orders has no column "staus"',
        ),
        ("forge.yaml", "key: [id]", "read: {timezone: Europe/Berln}", 'Did you mean "Europe/Berlin"?'),
        ("forge.yaml", "name: shop", "name: shop\nname: again", 'forge.yaml:2: The key "name" is also on line 1'),
        ("forge.yaml", "name: shop", "name: shop\nengine: {memory_limit: lots}", 'forge.yaml:2: "lots" is not a size'),
        ("transforms/towns.sql", "$rate", "$rat", 'towns.sql:1: transforms/parameters.yaml has no parameter "rat"'),
        (
            "transforms/towns.sql",
            "BY town",
            "BY twon",
            'towns.sql:2: There is no column "twon" here. Did you mean "town"?',
        ),
        ("transforms/towns.sql", "people.id", "people.idd", 'towns.sql:2: There is no column "idd" here'),
        ("transforms/towns.sql", "sum(", "summ(", 'summ does not exist. Did you mean "sum"?'),
        ("transforms/towns.sql", "AS total", "AS town", 'two columns named "town"'),
        ("transforms/towns.sql", "sum(amount) * $rate", "INTERVAL 1 DAY", 'Column "total": Iceberg cannot store'),
        ("transforms/towns.sql", "JOIN people", "JOIN history.people", "people has no history"),
        ("transforms/towns.sql", "FROM sales", "FROM {{ ref('sales') }}", "no templating"),
        ("transforms/sales.yaml", "column: amount", "column: amont", 'sales.yaml:3: sales has no column "amont"'),
        ("transforms/sales.yaml", "- range", "- rnage", 'sales.yaml:3: Unknown key "rnage". Did you mean "range"?'),
        (
            "transforms/sales.yaml",
            "expect:",
            "expect:\n  - references: {column: id, to: people.no}",
            'people has no column "no"',
        ),
        ("transforms/sales.yaml", "expect:", "expect:\n  - holds: amount + 1", "sales.yaml:3: This gives DECIMAL"),
        ("transforms/sales.yaml", "expect:", "expect:\n  - holds: sum(amount) > 1", "sales.yaml:3: "),
        ("transforms/sales.yaml", "expect:", "expect:\n  - holds: id IN (FROM people)", "This expression reads people"),
        (
            "transforms/sales.yaml",
            "expect:",
            "expect:\n  - matches: {column: id, pattern: '('}",
            "sales.yaml:3: This is not a regular",
        ),
        (
            "transforms/sales.yaml",
            "expect:",
            "expect:\n  - fresh: {column: id, within: 1d}",
            "needs a date or timestamp",
        ),
        ("transforms/sales.yaml", "expect:", "expect:\n  - fresh: {column: id, within: soon}", "is not a duration"),
        (
            "transforms/sales.yaml",
            "key: [id]",
            "columns: {amount: double}",
            "is DECIMAL(12,2), but its contract says DOUBLE",
        ),
        (
            "transforms/sales.yaml",
            "key: [id]",
            "tests: [{name: t, given: {order: []}, then: []}]",
            'does not read "order"',
        ),
        (
            "transforms/sales.yaml",
            "key: [id]",
            "partition_by: {column: id, every: day, start: 2024-01-01}",
            "needs a date",
        ),
        ("ontology/person.yaml", "name: name", "name: nmae", 'person.yaml:13: people has no column "nmae"'),
        ("ontology/person.yaml", "name: name", "nam: name", 'person.yaml:13: Person has no property "nam"'),
        ("ontology/person.yaml", "name: name", "name: {sql: now()}", "person.yaml:13: now depends on the clock"),
        ("ontology/person.yaml", "  name: name\n", "", 'Every Person needs "name"'),
        ("ontology/person.yaml", "type: text", "type: txet", 'person.yaml:5: "txet" is not a valid type'),
        ("ontology/person.yaml", "object: Person\nkey", "objct: Person\nkey", 'Did you mean "object"?'),
    ],
)
def test_one_mistake_gives_one_error_with_its_place(shop, file, old, new, said):
    errors = shop.write({"ontology/person.yaml": OBJECT}).edit(file, old, new).errors()
    assert said in errors[0]
    assert len(errors) == 1 or "rnage" in new


@pytest.mark.parametrize(
    ("file", "said"),
    [
        ("transforms/deep/Sales.sql", "already declares"),
        ("transforms/history.sql", "is reserved"),
        ("transforms/a.b.sql", "cannot be a name"),
        ("transforms/twons.yaml", 'Did you mean "towns"?'),
    ],
)
def test_names_are_unique_and_plain(shop, file, said):
    assert said in shop.write({file: "SELECT 1 AS id" if file.endswith("sql") else "key: [a]"}).errors()[0]


def test_warns_of_missing_tests_unknown_columns_and_open_orders(shop):
    shop.remove("data/people/1.csv").write({"transforms/some.sql": "SELECT id\nFROM sales\nLIMIT 1"})
    warnings = "\n".join(map(str, shop.project.check()))
    assert "transforms/sales.sql:1: sales has no test" in warnings
    assert "towns could not be checked, because not all columns of people are known" in warnings
    assert "transforms/some.sql:3: LIMIT without ORDER BY" in warnings


def test_columns_come_from_the_raw_zone_once_the_files_are_gone(shop):
    shop.build()
    shop.remove("data/orders/1.csv").edit("transforms/sales.sql", "status", "state")
    assert shop.errors() == ['transforms/sales.sql:3: orders has no column "state". Did you mean "status"?']


def test_yaml_is_1_2_and_files_may_come_from_windows(shop):
    shop.write(
        {
            "transforms/parameters.yaml": "rate: 0.10\r\nword: no\r\nzip: 01067\r\nday: 2024-03-01\r\n".encode(
                "utf-16"
            ),
            "transforms/p.sql": "SELECT $word AS w, $zip AS z, typeof($rate) AS t, typeof($day) AS d, 'ä'".encode(
                "cp1252"
            ),
        }
    ).build()
    assert shop.rows("FROM p") == [("no", "01067", "DECIMAL(3,2)", "DATE", "ä")]


def test_an_alias_that_contains_itself_is_refused(shop):
    assert "parameters.yaml" in shop.write({"transforms/parameters.yaml": "rate: &a [*a]"}).errors()[0]
