import logging


def test_commits_are_logged_and_sql_only_at_debug_level(scratch, caplog):
    scratch.write({"forge.yaml": "name: t", "transforms/one.sql": "SELECT 4711 AS n"})
    with caplog.at_level(logging.INFO, "forge_dagster"):
        scratch.build()
    assert "Committed entry 1 on production: one is built (changed tables: 1, new files: 1)" in caplog.messages
    assert "4711" not in caplog.text

    with caplog.at_level(logging.DEBUG, "forge_dagster"):
        scratch.edit("transforms/one.sql", "4711", "4712").build()
    assert any(message.startswith("COPY") for message in caplog.messages)
    assert "SELECT 4712 AS n" in caplog.text
    assert "Committed Iceberg snapshot" in caplog.text


def test_the_values_of_parameters_are_not_logged(engine, caplog):
    with caplog.at_level(logging.DEBUG, "forge_dagster"):
        engine.rows("SELECT ? LIKE '%'", "private")
    assert caplog.messages == ["SELECT ? LIKE '%'"]
