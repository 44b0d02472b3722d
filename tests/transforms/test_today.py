from datetime import UTC, date, datetime, timedelta

import time_machine

DATED = {
    "forge.yaml": "name: t",
    "transforms/dated.sql": "SELECT $today AS day",
    "transforms/dated.yaml": """
        tests:
          - {name: fixed, then: [{day: 2000-01-01}]}
          - {name: given, parameters: {today: 2024-02-29}, then: [{day: 2024-02-29}]}
        """,
    "transforms/plain.sql": "SELECT DATE '2030-05-01' AS due",
    "transforms/plain.yaml": "expect: [{holds: due >= $today, severity: warn, name: open}]",
    "transforms/code.py": """
        import pyarrow as pa
        from forge_dagster import transform

        @transform(reads=["plain"])
        def stamped(plain, parameters):
            return pa.table({"day": [parameters["today"]]})
        """,
}
EVENING = datetime(2030, 5, 1, 23, 0, tzinfo=UTC)


def test_only_what_uses_today_is_stale_the_next_day_and_verify_uses_the_recorded_date(scratch):
    with time_machine.travel(EVENING) as clock:
        assert scratch.write(DATED).build().check("plain", "open").passed
        assert scratch.status() == {}
        clock.shift(timedelta(hours=2))
        stale = ("stale", "$today changed")
        assert scratch.status() == {"dated": stale, "stamped": stale, "plain": ("unchecked", "expectations changed")}
        assert [each.status for each in scratch.project.verify().datasets] == ["equal"] * 3
        assert not scratch.build().check("plain", "open").passed
        assert scratch.rows("FROM dated UNION FROM stamped") == [(date(2030, 5, 2),)]
    assert [test.passed for test in scratch.project.test().tests] == [True, True]


def test_a_parameter_of_that_name_takes_its_place(scratch):
    files = {"forge.yaml": "name: t", "transforms/dated.sql": "SELECT $today AS day"}
    with time_machine.travel(EVENING) as clock:
        scratch.write(files | {"transforms/parameters.yaml": "today: 2020-01-02"}).build()
        clock.shift(timedelta(days=1))
        assert scratch.status() == {}
        assert scratch.value("FROM dated") == date(2020, 1, 2)
