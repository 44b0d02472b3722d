import json

import pytest
from projects import ORDERS, SHOP
from things import declare

from forge_dagster import ForgeError

ONTOLOGY = """
    object: Town
    key: name
    properties:
      name: {type: text}
      total: {type: number, scale: 2}
      big: {type: boolean, derived: total > 10}
      note: {type: text}
    rules: {positive: total >= 0}
    ---
    {mapping: m, object: Town, reads: towns, key: town, properties: {name: town, total: total}}
    ---
    {query: totals, sql: 'SELECT total FROM objects."Town@1"'}
    ---
    {query: notes, sql: 'SELECT note FROM objects."Town@1"(valid_at := ''2020-01-01'')'}
    ---
    {action: praise, object: Town@1, when: big, set: {note: "'well done'"}}
    """
FUNCTION = """
    import pyarrow as pa
    import pyarrow.compute as pc
    from forge_dagster import transform

    @transform(reads=["sales"], %s)
    def scores(sales: pa.Table) -> pa.Table:
        return pa.table({"no": sales["id"], "score": pc.add(sales["amount"], 1)})
    """
SCORED = """
    {object: Sale, key: no, properties: {no: {type: integer}, score: {type: number}}}
    ---
    {mapping: m, object: Sale, reads: scores, key: no, properties: {no: no, score: score}}
    """


@pytest.fixture
def towns(shop):
    return shop.write({"ontology/town.yaml": ONTOLOGY})


def build_towns(scratch):
    scratch.write(SHOP).write({"ontology/town.yaml": ONTOLOGY}).build()


@pytest.fixture
def built_towns(built):
    return built(build_towns)


def lines(trace):
    return [(origin["file"], origin["line"]) for origin in trace.origins]


def test_lineage_tells_values_from_conditions_before_any_build(towns):
    lineage = towns.project.lineage("Town.big")
    assert lineage.columns == ["orders.amount"]
    assert lineage.through == ["sales.amount", "towns.total", "objects.Town.total"]
    assert lineage.indirect == {
        "orders.customer": ["join"],
        "orders.id": ["group"],
        "orders.status": ["filter"],
        "people.id": ["join"],
        "people.town": ["group"],
    }
    assert not lineage.may_depend_on
    assert not (towns.root / ".forge").exists()


def test_impact_names_everything_that_a_column_reaches(towns):
    impact = towns.project.impact("ORDERS.Amount")
    assert impact.columns == ["sales.amount", "towns.total"]
    assert impact.properties == ["Town.big", "Town.total"]
    assert (impact.rules, impact.queries, impact.actions) == (["Town.positive"], ["totals"], ["praise"])
    assert {"sales.range_amount", "objects.Town.rule_positive"} <= set(impact.expectations)
    assert "sales.key" not in impact.expectations
    assert towns.project.impact("orders.status").indirect["notes"] == ["filter"]
    assert not towns.project.impact("people.name").columns


def test_identity_leads_from_what_it_compares_to_every_property(scratch):
    ontology = """
        {object: P, key: k, properties: {k: {type: text}, mail: {type: text}, x: {type: text}}, identity: {keys: mail}}
        ---
        {mapping: m, object: P, reads: s, key: id, properties: {k: id, mail: mail, x: x}}
        """
    project = declare(scratch, ontology, s="id,mail,x 1,a,b").project
    assert project.lineage("P.x").indirect["s.mail"] == ["identity"]
    assert project.impact("s.x").properties == ["P.x"]


def test_what_python_leaves_undeclared_may_depend_on_everything(shop):
    shop.write({"transforms/f.py": FUNCTION % 'lineage={"no": ["sales.id"]}', "transforms/wide.sql": "FROM scores"})
    shop.write({"transforms/last.sql": "SELECT no, score * 2 AS twice FROM wide"})
    for _ in ("before a build", "after one"):
        declared, open_ = shop.project.lineage("last.no"), shop.project.lineage("last.twice")
        assert declared.columns == ["orders.id"]
        assert "orders.id" not in declared.may_depend_on
        assert open_.columns == ["orders.amount", "orders.customer", "orders.id"]
        assert set(open_.may_depend_on) >= set(open_.columns)
        assert "last.twice" in shop.project.impact("orders.amount").may_depend_on
        shop.build()


@pytest.mark.parametrize(
    ("written", "said", "code"),
    [
        ("sales.amout", 'sales has no column "amout". Did you mean "amount"?', "unknown_column"),
        ("sale.id", 'Did you mean "sales"?', "unknown_name"),
    ],
)
def test_a_misspelt_column_gets_the_nearest(shop, written, said, code):
    with pytest.raises(ForgeError, match=said) as raised:
        shop.project.lineage(written)
    assert raised.value.code == code


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("id,customer,status\n4,1,paid\n", 'no column "amount"'),
        (ORDERS + "4,1,much,paid\n", '"much" in column "amount"'),
        ("id,customer,amount\n4,1,2.00\n", 'no column "status"'),
    ],
)
def test_a_delivery_that_lacks_or_retypes_a_column_lists_what_depends_on_it(built_towns, content, said):
    error = built_towns.write({"data/orders/2.csv": content}).build("orders", ok=False)["orders"].error
    assert all(part in error for part in (said, "towns.total", "Town.big", "Town.positive", "totals", "praise"))


def test_a_source_can_allow_a_column_to_be_missing(built_towns):
    built_towns.edit("forge.yaml", "key: [id]", "key: [id]\n    may_lack: [status]")
    built_towns.write({"data/orders/2.csv": "id,customer,amount\n4,1,2.00\n"})
    assert built_towns.build()["orders"].rows == 4


def test_a_trace_leads_through_a_join_and_a_sum_as_it_was_known(towns):
    commit = towns.commit()
    first = towns.build().report.run
    towns.write({"data/orders/2.csv": ORDERS + "3,2,9.00,paid\n" + "".join(f"{n},2,1.00,paid\n" for n in range(9, 40))})
    second = towns.edit("transforms/sales.sql", "'paid'", "'paid' AND id <> 2").build().report.run
    now, then = (
        towns.project.trace("Town", "Kiel", "big", limit=2),
        towns.project.trace("town", "Kiel", "TOTAL", known_at=first),
    )
    assert (now.value, now.counts, now.exact) == ("true", {"orders": 32}, True)
    assert lines(now) == [("data/orders/2.csv", 2), ("data/orders/2.csv", 3)]
    assert (then.value, lines(then)) == ("4.00", [("data/orders/1.csv", 3)])
    assert [step["dataset"] for step in then.path] == ["orders", "sales", "towns", "objects.Town"]
    assert {(step["commit"], step["run"], step["dirty"]) for step in then.path} == {(commit, first, False)}
    assert (now.path[1]["run"], now.path[1]["dirty"]) == (second, True)
    recorded = towns.value(f"SELECT inputs FROM forge.runs WHERE run = '{first}' AND dataset = 'towns'")
    assert then.path[2]["inputs"] == json.loads(recorded)


def test_a_trace_passes_through_objects_and_lookup_tables(built_towns):
    towns = built_towns
    towns.write(
        {
            "transforms/rates.csv": "town,rate\nBonn,2\nKiel,3\n",
            "transforms/taxes.sql": "SELECT name, total * rate::INT AS tax FROM objects.Town JOIN rates ON town = name",
            "ontology/tax.yaml": """
                {object: Tax, key: town, properties: {town: {type: text}, tax: {type: number}}}
                ---
                {mapping: m, object: Tax, reads: taxes, key: name, properties: {town: name, tax: tax}}
                """,
        }
    )
    first = towns.build().report.run
    towns.write({"transforms/rates.csv": "town,rate\nKiel,4\n"}).build()
    trace = towns.project.trace("Tax", "Kiel", "tax", known_at=first)
    assert lines(trace) == [("data/orders/1.csv", 3), ("transforms/rates.csv", 3)]


@pytest.mark.parametrize(
    ("declaration", "key", "exact"),
    [
        ('lineage={"no": ["sales.id"], "score": ["sales.amount"]}, per="row"', "", True),
        ('lineage={"no": ["sales.id"], "score": ["sales.amount"]}', "key: [id]", True),
        ('lineage={"no": ["sales.id"], "score": ["sales.amount"]}', "", False),
        ('per="row"', "key: [id]", False),
    ],
)
def test_a_trace_through_python_is_exact_where_it_can_be_and_says_where_not(built_shop, declaration, key, exact):
    shop = built_shop
    shop.write({"transforms/f.py": FUNCTION % declaration, "ontology/sale.yaml": SCORED, "transforms/sales.yaml": key})
    shop.build("Sale")
    trace = shop.project.trace("Sale", 2, "score")
    assert [origin["line"] for origin in trace.origins] == ([3] if exact else [2, 3])
    assert trace.exact == exact == (not any("scores is Python" in note for note in trace.notes))


def test_a_name_that_two_inputs_of_a_function_share_matches_no_rows(built_shop):
    shop = built_shop
    function = """
        import pyarrow as pa
        from forge_dagster import transform

        @transform(reads=["people", "sales"])
        def scores(people: pa.Table, sales: pa.Table) -> pa.Table:
            return pa.table({"id": people["id"], "no": people["id"], "score": sales["amount"][::-1]})
        """
    shop.write({"transforms/f.py": function, "ontology/sale.yaml": SCORED}).build()
    trace = shop.project.trace("Sale", 2, "score")
    assert (trace.exact, trace.counts["orders"]) == (False, 2)


def test_a_trace_finds_the_row_that_holds_then_and_the_one_that_stands_in_for_a_refused_row(scratch):
    ontology = """
        {object: P, key: k, properties: {k: {type: text}, n: {type: integer, max: 9}}}
        ---
        {mapping: m, object: P, reads: s, key: id, valid_from: since, properties: {k: id, n: n}}
        """
    declare(scratch, ontology, s="id,n,since a,1,2020-01-01 a,2,2021-01-01").build()
    scratch.write({"s.csv": "id,n,since\n\n\na,1,2020-01-01\na,77,2021-01-01\n"}).build()
    assert lines(scratch.project.trace("P", "a", "n", valid_at="2020-06-01")) == [("s.csv", 4)]
    kept = scratch.project.trace("P", "a", "n")
    assert (kept.value, lines(kept)) == ("2", [("s.csv", 3)])
    with pytest.raises(ForgeError, match="does not exist at that time"):
        scratch.project.trace("P", "a", "n", valid_at="2019-01-01")


def test_the_commands_print_for_people_and_for_mermaid(built_towns):
    towns = built_towns
    towns.write({"transforms/odd.sql": 'SELECT total AS "a""] --> b" FROM towns'})
    assert "orders.status" in towns.forge("lineage", "towns.total").stdout
    assert "data/orders/1.csv, line 3" in towns.forge("trace", "Town", "Kiel", "total").stdout
    chart = towns.forge("impact", "orders.amount", "--format", "mermaid").stdout
    assert chart.startswith("flowchart LR\n")
    assert '["a#34;#93; --#62; b"]' in chart
    assert '["query totals"]' in towns.forge("lineage", "--format", "mermaid").stdout
