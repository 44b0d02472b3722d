import json
import shutil
import sys
from datetime import datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from parts import change, in_grams, migrate
from projects import ORDERS, SHOP, TOTAL, Scratch
from things import HR, declare, declare_staff, deliver

from forge_dagster import ForgeError

MORE = {"data/orders/2.csv": ORDERS + "4,1,1.00,paid\n"}
SCALED = """
    import helpers
    from forge_dagster import transform

    @transform(reads=["sales"])
    def scaled(sales):
        from lib import late
        return sales.select(["id"]).append_column("by", [[helpers.FACTOR * late.FACTOR] * sales.num_rows])
    """


def rate(shop, number):
    return shop.write({"transforms/parameters.yaml": f"rate: {number}\n"})


@pytest.mark.slow
def test_production_runs_the_released_code_whatever_the_working_tree_holds(shop, monkeypatch):
    shop.write({"transforms/scaled.py": SCALED, "helpers.py": "FACTOR = 2", "lib/late.py": "FACTOR = 3"}).release()
    commit = shop.git("rev-parse", "HEAD").stdout.strip()
    rate(shop, 5).write({"helpers.py": "FACTOR = 7", "lib/late.py": "FACTOR = 7", **MORE}).commit()
    monkeypatch.syspath_prepend(shop.root)
    working = type(sys)("helpers")
    vars(working).update(__file__=str(shop.root / "helpers.py"), FACTOR=7)
    monkeypatch.setitem(sys.modules, "helpers", working)
    shop.write({"transforms/sales.sql": "SELEC", "forge.yaml": "{"})
    shutil.rmtree(shop.root / ".git")
    shutil.rmtree(shop.root / ".forge/cache")
    report = shop.build().report
    assert (report.commit, report.dirty, report.release) == (commit, False, 1)
    assert (shop.value(TOTAL), shop.rows('SELECT DISTINCT "by" FROM scaled')) == (25, [(6,)])
    assert shop.project.verify().ok
    assert f"with the code of release 1, commit {commit[:8]}" in shop.forge("build").stdout
    assert shop.errors()


def test_a_release_takes_only_what_is_committed(shop, monkeypatch):
    shop.write({"transforms/scaled.py": SCALED, "helpers.py": "FACTOR = 2", "lib/late.py": "FACTOR = 3"})
    shop.write({".gitignore": "helpers.py\n"}).commit()
    monkeypatch.syspath_prepend(shop.root)
    with pytest.raises(ForgeError, match="No module named 'helpers'"):
        shop.project.release()
    shop.write({".gitignore": "", "helpers.py": f"FACTOR = int(open('{shop.root}/n').read())", "n": "2"}).commit()
    with pytest.raises(ForgeError, match="reads n from the working folder"):
        shop.project.release()
    shop.write({"helpers.py": "FACTOR = 2"})
    (shop.root / "transforms/outside.sql").symlink_to(shop.root / "transforms/sales.sql")
    shop.commit()
    with pytest.raises(ForgeError, match=r"transforms/outside\.sql: This links to nothing in the project"):
        shop.project.release()
    shop.remove("transforms/outside.sql").commit()
    assert rate(shop, 9).project.release().warnings == (
        "Not committed, and so not released: transforms/parameters.yaml.",
    )
    assert shop.value(TOTAL) == 24
    assert not list((shop.root / ".forge/cache/code").glob("*/data/*/*"))


def test_a_project_in_a_subfolder_with_landing_files_elsewhere(tmp_path):
    repository = Scratch(tmp_path / "repository").write({"README": "Hello"})
    repository.commit()
    shop = Scratch(repository.root / "a b/shöp").write(SHOP)
    landing = shutil.move(shop.root / "data/orders", tmp_path / "landing")
    shop.edit("forge.yaml", "data/orders", str(landing))
    repository.commit()
    assert shop.project.release().ok
    repository.switch("trial", new=True)
    report = rate(shop, 2).project.diff()
    assert ([each.name for each in report.datasets], report.files) == (["towns"], ["transforms/parameters.yaml"])
    assert (landing / "1.csv").exists()


def test_a_refused_release_leaves_no_trace_and_loses_no_delivery(released_shop):
    shop = released_shop
    files = set((shop.root / ".forge/warehouse").rglob("*.parquet"))
    runs = shop.rows("FROM forge.runs")
    shop.write({"transforms/early.sql": "FROM orders", **MORE}).edit(
        "transforms/sales.sql", "amount\n", "-amount AS amount\n"
    ).commit()
    report = json.loads(shop.forge("release", "--json", status=1).stdout)
    assert (report["status"], report["release"]) == ("refused", 1)
    problems = [
        [dataset["problems"] for dataset in each["build"]["datasets"] if dataset["error"]]
        for each in (report, shop.project.release().to_dict())
    ]
    assert problems[0] == problems[1] != []
    assert (shop.rows("FROM forge.runs"), shop.project.branches()) == (runs, ())
    assert set((shop.root / ".forge/warehouse").rglob("*.parquet")) == files
    shop.build()
    assert shop.value(TOTAL) == 25
    shop.git("revert", "-n", "HEAD")
    shop.edit(
        "transforms/sales.yaml", "key:", "tests: [{name: none, given: {orders: []}, then: [{id: 1}]}]\nkey:"
    ).commit()
    assert "FAIL sales: none" in shop.forge("release", status=1).stdout


def test_a_release_shows_whole_or_not_at_all(released_shop):
    shop = released_shop
    shop.edit("transforms/sales.sql", "amount\n", "amount * 2 AS amount\n").commit()
    both, seen = "SELECT (SELECT sum(amount) FROM sales), (SELECT sum(total) FROM towns)", set()
    assert shop.project.release(reason="Twice", progress=lambda _: seen.update(shop.rows(both))).release == 2
    assert seen == {(24, 24)}
    latest = shop.project.releases()[0]
    assert (latest.reason, latest.by, latest.in_force) == ("Twice", "test@example.org", True)
    instant = datetime.fromisoformat(latest.at)
    moments = (instant - timedelta(microseconds=1), instant, latest.run)
    assert [shop.rows(both, known_at=each) for each in moments] == [[(24, 24)], [(48, 48)], [(48, 48)]]
    assert shop.project.release().status == "current"


def test_a_release_that_is_killed_leaves_the_old_one(released_shop):
    shop = released_shop
    dying = "import os, forge_dagster\n@forge_dagster.transform(reads=['towns'])\ndef last(towns): os._exit(9)"
    rate(shop, 2).write({"transforms/last.py": dying, **MORE}).commit()
    shop.forge("release", status=9)
    assert shop.value(TOTAL) == 24
    shop.build()
    shop.remove("transforms/last.py").release()
    assert shop.rows(f"{TOTAL} UNION ALL SELECT count(*) FROM raw.orders") == [(50,), (4,)]


def test_only_the_mainline_is_released(released_shop):
    shop = released_shop
    rate(shop.switch("trial", new=True), 2).commit()
    with pytest.raises(ForgeError, match="This is the branch trial"):
        shop.project.release()
    with pytest.raises(ForgeError, match="is not on main"):
        shop.project.release("trial")
    assert shop.project.release("main").status == "current"


def test_a_rollback_needs_a_release(shop):
    with pytest.raises(ForgeError, match="Nothing has been released"):
        shop.project.rollback()


@pytest.mark.slow
def test_rollbacks_go_back_release_by_release_without_computing(released_shop):
    shop = rate(released_shop, 2).release()
    rate(shop, 3).edit("transforms/towns.sql", "AS total", "AS total, 1 AS one").write(
        {"transforms/new.sql": "FROM towns"}
    ).release()
    withdrawn = shop.write(MORE).build().report.run
    files = set((shop.root / ".forge/warehouse").rglob("*.parquet"))
    assert set(shop.project.rollback(reason="Too much").datasets) == {"new", "orders", "sales", "towns"}
    assert set((shop.root / ".forge/warehouse").rglob("*.parquet")) == files
    assert (shop.value(TOTAL), shop.value("SELECT count(*) FROM raw.orders")) == (48, 4)
    catalog = shop.project.catalog()
    assert catalog.load_table("datasets.towns").scan().to_arrow().column_names == ["town", "total"]
    assert not catalog.table_exists("datasets.new")
    assert shop.build()["sales"].mode == "incremental"
    assert (shop.value(TOTAL), shop.value("SELECT sum(total) FROM new", known_at=withdrawn)) == (50, 75)
    assert "Release 1 is in force again" in shop.forge("rollback").stdout
    assert "none to go back to" in shop.forge("rollback", status=1).stderr
    shop.edit("transforms/towns.sql", "1 AS one", "'x' AS other").release()
    table = shop.project.catalog().load_table("datasets.towns")
    assert table.schema().find_field("other").field_id == 4
    assert sum(table.scan().to_arrow()["total"].to_pylist()) == 75
    assert [(each.id, each.restores) for each in shop.project.releases()] == [
        (6, None),
        (5, 1),
        (4, 2),
        (3, None),
        (2, None),
        (1, None),
    ]
    assert "Too much" in shop.forge("releases").stdout
    assert shop.project.rollback().release == 1


def test_a_rollback_across_a_migration_keeps_statements_and_edits(released_parts):
    parts = released_parts
    parts.project.act("weigh", 1, {"kg": 4})
    first = parts.build().report
    change(in_grams(parts), "  grade:", "  note: {type: text}\n  grade:")
    parts.write(
        {"ontology/more.yaml": "{action: fix, object: Part@2, set: {weight: '700', note: \"'odd'\"}}"}
    ).release()
    parts.project.act("fix", 2)
    parts.build()
    parts.project.rollback()
    objects = "SELECT weight FROM objects.Part ORDER BY number"
    assert parts.rows(objects) == [(4,), (0.5,)]
    assert parts.project.trace("Part", 2, "weight").path[0]["commit"] == first.commit
    assert "Decision 2 is about note in a withdrawn version" in parts.build()["objects.Part"].warnings[0]
    assert parts.rows(objects) == [(4,), (0.7,)]
    stated = "SELECT value, known_to IS NULL FROM statements.Part WHERE object = '2' AND property = 'weight'"
    stated += " ORDER BY known_from, value"
    assert parts.rows(stated) == [("0.5", False), ("500.0", False), ("700.0", False), ("0.5", True), ("0.7", True)]
    assert parts.project.verify().ok
    change(parts, "  grade:", "  colour: {type: text}\n  grade:").release()
    assert parts.rows("SELECT weight, note FROM objects.Part ORDER BY number") == [(4000, None), (700, "odd")]
    parts.project.rollback()
    change(parts, "unit: g", "unit: mg").edit("ontology/migrations.yaml", "1000", "1000000").release()
    assert parts.rows(objects) == [(4_000_000,), (700_000,)]


@pytest.mark.slow
def test_an_edit_that_the_old_version_cannot_hold_waits_for_the_new_one(released_parts):
    parts = released_parts
    change(change(parts, "b: Good", "b: Good, c: Poor"), "unit: kg", "unit: g")
    change(parts, "weight: kg,", "weight: {column: kg, unit: kg},")
    text = (parts.root / "ontology/t.yaml").read_text().partition("---\n{action")[0]
    parts.write(
        {
            "ontology/t.yaml": text
            + "---\n{action: fix, object: Part@2, set: {weight: '9', grade: \"'c'\", name: \"'pin'\"}}"
        }
    )
    migrate(parts, "{migration: Part, to: 2, forward: {weight: weight * 1000}}").release()
    parts.project.act("fix", 2)
    parts.project.rollback()
    assert "about weight, grade in a withdrawn" in parts.build()["objects.Part"].warnings[0]
    second = "SELECT name, weight, grade FROM objects.Part WHERE number = 2"
    assert parts.rows(second) == [("pin", 0.5, "b")]
    assert parts.project.release().ok
    assert parts.rows(second) == [("pin", 9, "c")]


def test_an_edit_is_known_again_once_the_build_has_caught_up(released_parts):
    parts = released_parts.write({"transforms/one.sql": "SELECT 1 AS one"}).release()
    parts.project.act("weigh", 1, {"kg": 4})
    parts.build()
    parts.project.rollback()
    edits = "SELECT known_to IS NULL FROM statements.Part WHERE decision = 1 ORDER BY known_from"
    assert parts.rows(edits) == [(False,)]
    parts.build()
    assert parts.rows(edits) == [(False,), (True,)]


@pytest.mark.slow
def test_a_type_that_the_release_left_alone_keeps_its_arrivals(scratch):
    declare_staff(scratch).release().write({"transforms/one.sql": "SELECT 1 AS one"}).release()
    for later in ("z,9,n,t,,D3", "z,9,n,t,,D3 c,9,n,t,,D2"):
        deliver(scratch, hr=f"{HR} a,1,n,t,,D1 b,2,n,t,a, {later}").build()
    desk = "SELECT desk FROM objects.Employee WHERE number = 9"
    assert scratch.rows(desk) == [("D3",)]
    scratch.project.rollback()
    assert not scratch.rows(desk)
    scratch.build()
    assert scratch.rows(desk) == [("D3",)]
    assert scratch.project.verify().ok


@pytest.mark.slow
def test_a_file_that_a_function_reads_is_released_with_it(shop):
    reading = SCALED.replace("helpers.FACTOR * late.FACTOR", "int(open('transforms/by.txt').read())")
    shop.write(
        {"transforms/scaled.py": reading, "helpers.py": "", "lib/late.py": "", "transforms/by.txt": "2"}
    ).release()
    shop.write({"transforms/by.txt": "3", **MORE}).forge("build")
    assert shop.rows('SELECT DISTINCT "by" FROM scaled') == [(2,)]
    assert shop.release().rows('SELECT DISTINCT "by" FROM scaled') == [(3,)]


@pytest.mark.slow
def test_files_that_only_a_withdrawn_path_named_no_longer_count(released_shop):
    shop = released_shop
    shop.write({"data/orders/test/3.csv": ORDERS + "9,1,1000.00,paid\n", **MORE})
    shop.edit("forge.yaml", "orders/*.csv", "orders/**/*.csv")
    assert [(each.name, each.added) for each in shop.project.diff().datasets][:2] == [("orders", 1), ("sales", 1)]
    assert shop.release().value(TOTAL) == 1025
    assert "data/orders/test/3.csv" in shop.project.rollback().warnings[0]
    shop.build()
    assert (shop.value(TOTAL), shop.value("SELECT count(*) FROM history.orders")) == (25, 4)
    assert shop.project.verify().ok
    assert shop.release().value(TOTAL) == 1025


@pytest.mark.slow
def test_what_a_withdrawn_release_marked_and_merged_stays_masked_and_on_record(scratch):
    ontology = """
        {object: P, key: id, properties: {id: {type: text}, mail: {type: text}}}
        ---
        {mapping: crm, object: P, reads: crm, key: id, properties: {id: id, mail: mail}}
        ---
        {role: sales, objects: [P@1]}
        """
    declare(scratch, ontology, crm="id,mail a,x b,x").release()
    ontology = ontology.replace("text}}}", "text}, ssn: {type: text, markings: [personal]}}, identity: {keys: [mail]}}")
    ontology += "---\n        {mapping: hr, object: P, reads: hr, key: id, properties: {id: id, ssn: ssn}}"
    declare(scratch, ontology, crm="id,mail a,x b,x", hr="id,ssn a,SECRET").release().project.rollback()
    for _ in range(2):
        statements = "SELECT value FROM statements.P WHERE property = 'ssn'"
        for sql, masked in ((statements, []), ("SELECT ssn FROM raw.hr", [(None,)])):
            assert (scratch.rows(sql), scratch.rows(sql, role="sales")) == ([("SECRET",)], masked)
        assert scratch.rows("SELECT event, withdrawn_at IS NOT NULL FROM forge.merges") == [("merge", True)]
        scratch.build()


VARIANTS = [
    ("transforms/sales.sql", "status = 'paid'", "'open' <> status AND id > 1"),
    ("transforms/parameters.yaml", "rate: 1\n", "rate: 1.5\n"),
    ("forge.yaml", "decimal(12,2)", "decimal(14,3)"),
    ("ontology/t.yaml", "amount: amount", "amount: {sql: amount + 1}"),
]
SALES = """
    {object: Sale, key: id, properties: {id: {type: integer}, amount: {type: number}}}
    ---
    {mapping: shop, object: Sale, reads: sales, key: id, properties: {id: id, amount: amount}}
    """
ROWS = st.dictionaries(
    st.integers(1, 30), st.tuples(st.integers(1, 9), st.sampled_from(["paid", "open"])), min_size=1, max_size=2
)
STEPS = st.lists(st.one_of(ROWS, st.sampled_from(VARIANTS), st.just("rollback")), min_size=4, max_size=9)


@pytest.mark.slow
@settings(max_examples=max(settings().max_examples // 3, 1))
@given(STEPS)
def test_any_run_of_releases_and_rollbacks_ends_as_a_first_build_does(tmp_path_factory, steps):
    shop = Scratch(tmp_path_factory.mktemp("shop")).write({**SHOP, "ontology/t.yaml": SALES})
    shop.write({"data/orders/1.csv": ORDERS + "".join(f"{n},{n % 2 + 1},5,paid\n" for n in range(1, 25))})
    shop.write({".gitignore": "data/\n"}).release()
    tables = [f"FROM {name} ORDER BY ALL" for name in ("orders", "sales", "towns", "objects.Sale")]
    stated = "SELECT object::BIGINT, value::DOUBLE FROM statements.Sale WHERE property = 'amount' AND known_to IS NULL"
    stated += " ORDER BY 1"
    known, depth = {}, 0
    for number, step in enumerate(steps, 2):
        if isinstance(step, dict):
            lines = "".join(f"{key},1,{amount},{status}\n" for key, (amount, status) in step.items())
            shop.write({f"data/orders/{number}.csv": ORDERS + lines})
        elif step != "rollback":
            file, *texts = step
            shop.edit(file, *(texts if texts[0] in (shop.root / file).read_text() else texts[::-1])).release()
            depth += 1
        elif depth:
            shop.project.rollback()
            depth -= 1
        run = shop.build().report.run
        known[run] = [shop.rows(sql) for sql in tables]
        assert shop.rows(stated) == known[run][-1]
    assert {run: [shop.rows(sql, known_at=run) for sql in tables] for run in known} == known
    fresh = Scratch(
        shutil.copytree(shop.root, tmp_path_factory.mktemp("fresh") / "p", ignore=shutil.ignore_patterns(".forge"))
    )
    fresh.git("reset", "-q", "--hard", shop.project.releases()[0].commit)
    fresh.build()
    assert [fresh.rows(sql) for sql in tables] == known[run]
