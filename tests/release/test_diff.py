import json
import re

import pytest
from markdown_it import MarkdownIt
from parts import change, in_grams
from people import crowd, declare_people
from projects import ORDERS
from things import HR, declare_staff, deliver

from forge_dagster import ForgeError
from forge_dagster.cli.printing.diff import diff_blocks
from forge_dagster.cli.printing.document import as_markdown
from forge_dagster.core.errors import ErrorCode
from forge_dagster.release.compare_rows import RowComparison
from forge_dagster.sql.writer import TableWriter


def begin(scratch):
    scratch.release()
    return scratch.switch("trial", new=True)


@pytest.fixture
def trial(released_shop):
    """The released shop, with the new branch trial checked out."""
    return released_shop.switch("trial", new=True)


def counts(report):
    return {each.name: (each.added, each.removed, each.changed) for each in report.datasets}


def compared(engine, old, new, key=()):
    states = (TableWriter(engine, "t").rewrite(query, None) for query in (old, new))
    return RowComparison(engine, *states).diff("t", key)


@pytest.mark.parametrize(
    ("old", "new", "differs"),
    [
        ("17.00::DECIMAL(12,2)", "20.2300::DECIMAL(38,4)", True),
        ("17.00::DECIMAL(12,2)", "17.0000::DECIMAL(38,4)", False),
        ("17.00::DECIMAL(12,2)", "17.0001::DECIMAL(38,4)", True),
        ("17.0001::DECIMAL(38,4)", "17.00::DECIMAL(12,2)", True),
        ("17", "17.4::DOUBLE", True),
        ("0.10::DECIMAL(3,2)", "0.1::DOUBLE", False),
        ("0.00001::DOUBLE", "0.00001::DECIMAL(9,6)", False),
        ("9007199254740993", "9007199254740992::DOUBLE", True),
        ("9007199254740992::DOUBLE", "9007199254740993", True),
        ("7", "'7'", False),
        ("'007'", "7", True),
        ("7", "'007'", True),
        ("7", "'seven'", True),
        ("NULL::INT", "'seven'", True),
        ("NULL::INT", "NULL::TEXT", False),
        ("NULL::INT", "0", True),
        ("TIMESTAMP '2024-01-01 00:00'", "DATE '2024-01-01'", False),
        ("TIMESTAMP '2024-01-01 12:00'", "DATE '2024-01-01'", True),
        ("DATE '2024-01-01'", "TIMESTAMPTZ '2024-01-01 12:00:00+00'", True),
        ("true", "5", True),
        ("[1, 2]", "[1.0, 2.0]", False),
        ("{a: 1}", "{b: 1}", True),
        ("{a: 1}", "1", True),
        ("1", "[1]", True),
        ("0.1::DOUBLE + 0.2::DOUBLE", "0.3::DOUBLE", False),
        ("0.3::DOUBLE", "0.300001::DOUBLE", True),
        ("NULL::DOUBLE", "0::DOUBLE", True),
        ("'nan'::DOUBLE", "'nan'::DOUBLE", False),
        ("'inf'::DOUBLE", "1::DOUBLE", True),
    ],
)
def test_values_are_compared_whatever_their_types(engine, old, new, differs):
    sides = [f"SELECT 1 AS id, {value} AS v" for value in (old, new)]
    keyed, keyless = compared(engine, *sides, ["id"]), compared(engine, *sides)
    assert (keyed.added, keyed.removed, keyed.changed) == (0, 0, differs)
    assert (keyless.added, keyless.removed, keyless.changed) == (differs, differs, 0)


def test_rows_are_matched_by_a_key_that_both_sides_have_once(engine):
    old = "FROM (VALUES (1, 'a', 'x'), (2, 'b', 'x'), (NULL, 'c', 'x'), (4, 'd', 'x')) t(id, name, gone)"
    new = "FROM (VALUES ('1', 'a', 5), ('2', 'B', NULL), (NULL, NULL, 5), ('5', 'd', 5)) t(ID, name, fresh)"
    found = compared(engine, old, new, ["id"])
    assert (found.added, found.removed, found.changed) == (1, 1, 2)
    assert {each.name: each.changed for each in found.columns} == {"name": 2, "fresh": 2, "gone": 3}
    assert [(each.key, each.before, each.after) for each in found.columns[0].samples] == [
        ({"ID": "2"}, "b", "B"),
        ({"ID": None}, "c", None),
    ]
    assert (found.removed_sample, found.added_sample[0]["ID"]) == ([{"id": "4", "name": "d", "gone": "x"}], "5")
    twice = compared(engine, "FROM (VALUES (1), (1), (1), (2)) t(id)", "FROM (VALUES (1), (2)) t(id)", ["id"])
    assert (twice.key, twice.added, twice.removed) == ([], 0, 2)
    apart = compared(engine, "SELECT 1 AS a", "SELECT 1 AS b", ["b"])
    assert (apart.added, apart.removed, apart.schema_changed) == (1, 1, True)
    assert compared(engine, "SELECT 1 a, 2 b", "SELECT 2 b, 1 a").schema[0].after == "b, a"


@pytest.mark.slow
def test_a_diff_shows_the_change_alone(trial):
    trial.edit("transforms/sales.sql", "status = 'paid'", "amount > 5").commit()
    trial.write({"data/orders/2.csv": ORDERS + "4,1,50.00,open\n"}).build()
    report = trial.project.diff()
    assert counts(report) == {"sales": (1, 1, 0), "towns": (1, 1, 0)}
    assert (report.ok, report.untested, report.dependents) == (True, ["sales"], ["towns"])
    assert (report.files, report.notes) == (
        ["transforms/sales.sql"],
        ["Left out: 1 new file that production has not taken."],
    )
    assert [(each.name, each.after.passed) for each in report.expectations] == [
        ("key", True),
        ("range_amount", True),
    ]
    assert trial.value("SELECT sum(amount) FROM sales") == 29
    said = []
    assert trial.project.diff(progress=said.append) == report
    assert not [text for text in said if text.startswith("building")]
    trial.main.build("orders")
    assert counts(trial.project.diff()) == {"sales": (2, 1, 0), "towns": (2, 2, 0)}
    assert trial.main.value("SELECT sum(total) FROM towns") == 24


def test_what_production_has_yet_to_build_is_not_laid_to_the_change(trial):
    trial.write({"data/orders/2.csv": ORDERS + "4,1,50.00,paid\n"}).main.build("orders")
    trial.write({"transforms/extra.sql": "SELECT 1 AS one"})
    report = trial.project.diff()
    assert (counts(report), report.dirty, report.datasets[0].status) == ({"extra": (1, 0, 0)}, True, "new")
    assert trial.git("status", "--short").stdout == "?? data/orders/2.csv\n?? transforms/extra.sql\n"


def test_a_branch_that_is_behind_does_not_seem_to_undo_a_release(trial):
    trial.remove("transforms/towns.sql").commit()
    trial.switch("main").edit("transforms/sales.sql", "amount\n", "amount * 2 AS amount\n").release()
    report = trial.project.diff("trial")
    assert [(each.name, each.status, each.removed) for each in report.datasets] == [("towns", "removed", 2)]
    trial.switch("trial").edit("transforms/sales.sql", "amount\n", "amount * 3 AS amount\n").commit()
    with pytest.raises(ForgeError, match=r"conflicts with commit \w+ in transforms/sales.sql"):
        trial.project.diff()


def test_parameters_lookups_and_new_sources_are_reviewed_like_code(shop):
    begin(shop.write({"transforms/rates.csv": "town,rate\nBonn,1\n", "transforms/rates.yaml": "key: town"}))
    shop.write({"transforms/rates.csv": "town,rate\nBonn,2\n", "data/new.csv": "a\n1\n2\n"})
    shop.edit("transforms/parameters.yaml", "rate: 1", "rate: 1.5").edit(
        "forge.yaml", "sources:", "sources:\n  new: {path: data/new.csv}"
    )
    report = shop.project.diff()
    assert counts(report) == {"new": (2, 0, 0), "rates": (0, 0, 1), "towns": (2, 2, 0)}
    assert [(each.name, each.before, each.after) for each in report.parameters] == [("rate", "1", "1.5")]
    assert shop.main.value("SELECT count(*) FROM forge.deliveries") == 2


def test_before_any_build_the_mainline_is_built_for_comparison(shop):
    shop.commit()
    shop.switch("trial", new=True).edit("transforms/parameters.yaml", "rate: 1", "rate: 2")
    assert counts(shop.project.diff()) == {"towns": (2, 2, 0)}
    assert not shop.main.rows("FROM forge.runs")


@pytest.mark.slow
def test_a_failing_test_or_expectation_is_reported_with_status_1(shop):
    shop.edit(
        "transforms/sales.yaml",
        "key:",
        "tests: [{name: one, given: {orders: [{id: 1, status: paid}]}, then: [{id: 1}]}]\nkey:",
    )
    begin(shop).edit("transforms/sales.sql", "id, customer, amount", "-id AS id, customer, -amount AS amount")
    report = json.loads(shop.forge("diff", "--json", status=1).stdout)
    assert [(test["name"], test["passed"]) for test in report["tests"]] == [("one", False)]
    assert [(each["dataset"], each["known"]) for each in report["failures"]] == [("sales", False)]
    assert report["expectations"][1]["after"] == {"severity": "abort", "passed": False, "failing_rows": 2}
    assert "fails on 2 rows (abort)" in shop.forge("diff", status=1).stdout
    shop.git("checkout", "-q", ".")
    shop.edit("transforms/sales.yaml", "  - range: {column: amount, min: 0}\n", "  - not_null: id\n")
    assert [each.name for each in shop.project.diff().expectations if not each.after] == ["range_amount"]


def test_a_failure_that_production_has_too_is_not_the_changes(trial):
    trial.write({"data/orders/2.csv": ORDERS + "4,1,-1.00,paid\n"}).main.build(ok=False)
    report = trial.edit("transforms/parameters.yaml", "rate: 1", "rate: 2").project.diff()
    assert (report.ok, [each.known for each in report.failures], list(counts(report))) == (True, [True], ["towns"])


def test_a_branch_cannot_unmask_what_production_marks(shop):
    begin(shop.write({"transforms/people.yaml": "markings: {name: [personal]}\nkey: id"})).remove(
        "transforms/people.yaml"
    )
    shop.write(
        {
            "transforms/copy.sql": "SELECT id, name || '!' AS shout FROM people",
            "transforms/copy.yaml": "expect: [{matches: {column: shout, pattern: x}, severity: warn}]",
        }
    )
    report = shop.edit("forge.yaml", "name: shop", "name: shop\nunmasked_in_reports: [personal]").project.diff()
    assert report.datasets[0].added_sample[0] == {"id": "1", "shout": "***"}
    assert any(each.sample for each in report.expectations)
    assert "Ada" not in report.to_json()
    assert [each.name for each in report.access] == ["markings of people.name", "unmasked_in_reports"]


@pytest.mark.slow
def test_a_threshold_shows_as_objects_that_split_or_merge(scratch):
    begin(declare_people(scratch, crowd(120)))
    objects = scratch.value("SELECT count(*) FROM objects.Person")
    change(scratch, "link_above: 0.9", "link_above: 0.99999999999999").commit()
    [person] = scratch.project.diff().datasets
    assert person.objects.split == person.added == scratch.value("SELECT count(*) FROM objects.Person") - objects > 0
    assert person.objects.new_reviews == person.added
    assert re.fullmatch(r"(crm:[\d-]+), \1b", person.objects.split_sample[0]["after"])
    scratch.switch("main").git("merge", "-q", "trial")
    change(scratch.release(), "link_above: 0.99999999999999", "link_above: 0.9")
    [back] = scratch.project.diff().datasets
    assert (back.objects.merged, back.objects.split, back.removed) == (person.added, 0, person.added)


@pytest.mark.slow
def test_a_conflict_shows_although_no_object_changes(scratch):
    deliver(declare_staff(scratch), hr=f"{HR} a,1,n,t,,D1 b,2,n,t,a,D2 c,1,n,t,,D3")
    change(scratch, "reads: hr", "reads: staff").write({"transforms/staff.sql": "FROM hr WHERE id <> 'c'"})
    begin(scratch).write({"transforms/staff.sql": "FROM hr"})
    found = {each.name: each for each in scratch.project.diff().datasets}["objects.Employee"]
    assert (found.changed, found.objects.new_conflicts, found.objects.records_changed) == (0, 1, 1)
    assert found.objects.conflict_sample == [{"object": "1", "property": "desk", "candidates": "D1, D3"}]


def test_a_migration_can_be_rewritten_on_a_branch(released_parts):
    parts = in_grams(released_parts.switch("trial", new=True))
    report = parts.project.diff()
    assert (counts(report), report.actions, report.queries) == ({"objects.Part": (0, 0, 2)}, ["weigh"], ["weights"])
    parts.build()
    change(parts, "unit: g", "unit: mg").edit("ontology/migrations.yaml", "1000", "1000000")
    assert "began anew" in parts.build().report.warnings[0]
    assert parts.value("SELECT max(weight) FROM objects.Part") == 3_000_000
    assert "Part:\n  1:" in (lock := (parts.root / "ontology/versions.lock").read_text())
    assert "  3:" not in lock


def test_a_change_that_only_other_views_show_is_not_called_none(released_parts):
    parts = in_grams(released_parts).edit("forge.yaml", "mode: snapshot", "mode: snapshot, key: [id, since]")
    begin(parts).edit("ontology/migrations.yaml", "weight / 1000", "weight / 100")
    report = parts.edit("forge.yaml", "mode:", "dated_by: erp.csv, mode:").project.diff()
    assert counts(report) == {"history.erp": (3, 3, 0), "objects.Part@1": (0, 0, 2)}
    assert (report.queries, report.unchanged) == (["weights"], [])
    parts.git("checkout", "-q", ".")
    report = change(parts, "name: {type: text}", "name: {type: text, resolve: {leading: [erp]}}").project.diff()
    assert "may differ at other valid times" in report.notes[0]


def test_a_new_source_has_only_the_files_of_its_present_path(trial):
    trial.write({"a.csv": "v\nwrong\n", "b.csv": "v\nright\n"})
    trial.edit("forge.yaml", "sources:", "sources:\n  new: {path: a.csv}").project.diff()
    assert trial.edit("forge.yaml", "a.csv", "b.csv").project.diff().datasets[0].added_sample == [{"v": "right"}]


def test_a_branch_from_before_a_version_is_told_to_catch_up(released_parts):
    released_parts.git("branch", "trial")
    parts = in_grams(released_parts).release()
    with pytest.raises(ForgeError, match=r"Production has Part@2, which this branch lacks"):
        parts.switch("trial").project.check()
    assert not parts.project.diff().datasets


def test_data_stays_text_in_every_format(trial):
    nasty = "<script>x</script>|`a` *b* [c](http://d) @all \x1b[2J\n/merge ![i](j) &lt;"
    trial.write({"transforms/extra.sql": f"SELECT '{nasty}' AS \"<b>|\""})
    printed = trial.forge("diff", "-o", "r.md", "-o", "r.html", "-o", "r.json").stdout
    markdown, html, data = ((trial.root / f"r.{suffix}").read_text() for suffix in ("md", "html", "json"))
    assert json.loads(data)["datasets"][0]["added_sample"] == [{"<b>|": nasty}]
    assert "\x1b" not in printed + markdown + html
    assert "&lt;script&gt;" in html
    assert "<script" not in html
    rendered = MarkdownIt("commonmark").enable("table").render(markdown)
    assert set(re.findall(r"<(\w+)", rendered)) <= {
        "h2",
        "h3",
        "p",
        "strong",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "code",
    }
    [cell] = re.findall(r"<td>(&lt;script.*)</td>", rendered)
    assert "<code>@all</code>" in cell
    assert re.sub("</?code>", "", cell) in html
    assert "needs another format" in trial.forge("diff", "-o", "r.txt", status=2).stderr


def test_markdown_fits_a_comment(shop):
    wide = ", ".join(f"repeat('ü', 200) || id AS c{number}" for number in range(60))
    begin(shop.write({"transforms/wide.sql": f"SELECT id, {wide} FROM orders", "transforms/wide.yaml": "key: id"}))
    markdown = as_markdown(diff_blocks(shop.edit("transforms/wide.sql", "ü", "ö").project.diff()))
    assert 50_000 < len(markdown.encode()) < 65_536
    assert "| wide | 3 | 0 | 0 | 3 |" in markdown
    assert markdown.endswith("The HTML report has all of it.\n")


def test_a_diff_needs_git_and_a_known_branch(shop):
    assert "not in a Git repository" in shop.forge("diff", status=2).stderr
    shop.commit()
    shop.switch("trial", new=True)
    with pytest.raises(ForgeError, match='Did you mean "trial"') as raised:
        shop.project.diff("trail")
    assert raised.value.code is ErrorCode.UNKNOWN_NAME
