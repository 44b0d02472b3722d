import socket

import pytest

GIVEN = "given: {orders: [{id: 1, status: paid, amount: 2.50}, {id: 2, status: open}]}"


def only_result(scratch):
    [result] = scratch.project.test().tests
    return result


def with_test(shop, body):
    return shop.write({"transforms/sales.yaml": f"tests:\n  - {{name: mine, {body}}}"})


def test_a_failure_shows_the_rows_that_differ(shop):
    result = only_result(with_test(shop, f"{GIVEN}, then: [{{id: 1, amount: 2.5}}, {{id: 1, amount: 2.5}}, {{id: 2}}]"))
    assert (result.passed, result.place) == (False, "transforms/sales.yaml:2")
    assert result.message.splitlines() == ["           id  amount", "- missing  1   2.50", "- missing  2   NULL"]
    assert "+ unexpected  1" in only_result(with_test(shop, f"{GIVEN}, then: []")).message


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (f"{GIVEN}, then: [{{amount: 2.504}}]", '2.504 does not fit "amount"'),
        (f"{GIVEN}, then: [{{amont: 1}}]", 'sales has no column "amont". Did you mean "amount"?'),
        ("given: {orders: [{staus: paid}]}, then: []", 'orders has no column "staus"'),
        ("given: {orders: [{id: x}]}, then: []", "does not fit its column"),
    ],
)
def test_a_mistake_in_a_test_fails_it(shop, body, said):
    assert said in only_result(with_test(shop, body)).message


def test_tests_need_no_data_and_leave_no_trace(shop):
    with_test(shop, f"{GIVEN}, then: [{{id: 1}}]").remove("data/orders/1.csv")
    report = shop.project.test()
    assert (report.ok, len(report.tests), report.untested) == (True, 1, ("towns",))
    assert not (shop.root / ".forge").exists()


def test_without_any_data_a_column_that_no_row_names_is_null(shop):
    with_test(shop, "given: {orders: [{id: 1}]}, then: []").remove("data/orders/1.csv")
    assert only_result(shop).message == ""


def test_floats_compare_within_a_tolerance(scratch):
    files = {
        "transforms/t.sql": "SELECT 0.1::DOUBLE + 0.2::DOUBLE AS x",
        "transforms/t.yaml": "tests: [{name: t, then: [x: 0.3]}]",
    }
    assert only_result(scratch.write({"forge.yaml": "name: t", **files})).passed
    assert not only_result(scratch.edit("transforms/t.yaml", "0.3", "0.30001")).passed


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("extra = random.random()", "not repeatable"),
        ("extra = datetime.date.today().year", "not repeatable"),
        ("open(HERE / 'out.txt', 'w')", "f.py:8: The transform writes the file"),
        ("pq.write_table(pa.table({'a': [1]}), str(HERE / 'out.parquet'))", "out.parquet"),
        ("pq.write_table(pa.table({'a': [1]}), 'out.parquet')", "file out.parquet"),
        ("extra = len((HERE / 'f.yaml').read_text())", "reads the file"),
        ("with contextlib.suppress(Exception), socket.socket() as s: s.connect(SERVER)", "opens a connection"),
        ("subprocess.run(['true'])", "starts a process"),
        ("print(pa.table({'a': [1]}).to_pandas(), zoneinfo.ZoneInfo('Asia/Tokyo'))", ""),
    ],
)
def test_a_python_transform_must_be_repeatable_and_keep_to_itself(scratch, body, said):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"""
            import contextlib, datetime, pathlib, random, socket, subprocess, zoneinfo
            import pyarrow as pa, pyarrow.parquet as pq
            from forge_dagster import transform
            HERE, SERVER = pathlib.Path(__file__).parent, {server.getsockname()}
            @transform(reads=[])
            def f():
                extra = 0
                {body}
                return pa.table({{"n": [1], "extra": [extra]}})
            """
        scratch.write(
            {"forge.yaml": "name: t", "transforms/f.py": code, "transforms/f.yaml": "tests: [{name: t, then: [n: 1]}]"}
        )
        result = only_result(scratch)
    assert said in result.message
    assert result.passed == (not said)


def run_pytest(scratch, status):
    """Only FORGE's plugin is loaded, by its entry point, since importing the other installed ones takes seconds."""
    command = "pytest", "-p", "no:cacheprovider", "-p", "forge"
    return scratch.shell(*command, status=status, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}).stdout


@pytest.mark.slow
def test_pytest_collects_the_same_tests(shop):
    with_test(shop, f"{GIVEN}, then: [{{id: 1}}]")
    assert "1 passed" in run_pytest(shop, status=0)
    shop.edit("transforms/sales.sql", "=", "<>")
    output = run_pytest(shop, status=1)
    assert "FAILED transforms/sales.yaml::mine" in output
    assert "+ unexpected  2" in output
    shop.edit("transforms/sales.sql", "orders", "order_s")
    assert 'There is no table "order_s"' in run_pytest(shop, status=2)
