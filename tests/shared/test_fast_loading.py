"""Deliveries that are spliced, batched or read on several threads work on a shared store like any other."""

import duckdb
import pytest

from forge_dagster.ingest.shortcuts import MIN_LARGE_BYTES

pytestmark = pytest.mark.shared

THING = """
    {object: Thing, key: id, properties: {id: {type: integer}, v: {type: text}}}
    ---
    {mapping: m, object: Thing, reads: few, key: id, properties: {id: id, v: v}}
    """
PADDING = 200


@pytest.mark.parametrize("engine", ["duckdb", "spark"])
def test_their_rows_are_traced_withdrawn_and_verified(scratch, tmp_path, engine):
    rows = MIN_LARGE_BYTES // PADDING
    files = {f"data/3-{n}.csv": f"id,v,pad\n{n},small,\n" for n in range(4)}
    files |= {"transforms/few.sql": "SELECT id, v FROM s WHERE id < 6", "ontology/thing.yaml": THING}
    scratch.source("path: data/*, key: [id], columns: {id: bigint}", files)
    with (scratch.root / "forge.yaml").open("a") as config:
        config.write(f"\nengine: {engine}\nspark: {{master: 'local[1]'}}\n")
    for name, ids in (("1.parquet", f"range({rows})"), ("2.csv", f"range(5, {rows} + 5)")):
        query = f"SELECT range AS id, '{name}' AS v, repeat('x', {PADDING}) AS pad FROM {ids}"
        duckdb.sql(f"COPY ({query}) TO '{tmp_path / name}'")
        scratch.write({f"data/{name}": (tmp_path / name).read_bytes()})
    # A JVM that an earlier test has started in this process does not have the servers' passwords.
    scratch.forge("build")

    assert scratch.rows("FROM few ORDER BY id")[3:] == [(3, "small"), (4, "1.parquet"), (5, "2.csv")]
    origins = [origin for key in (3, 4, 5) for origin in scratch.project.trace("Thing", key, "v").origins]
    assert [(origin["file"], origin["line"]) for origin in origins] == [
        ("data/3-3.csv", 2),
        ("data/1.parquet", 5),
        ("data/2.csv", 2),
    ]
    theirs = scratch.project.catalog().load_table("raw.s").scan("id = 5").to_arrow()
    assert sorted(theirs["_line"].to_pylist()) == [2, 6]

    scratch.project.withdraw("s", "data/2.csv", reason="wrong")
    for options in ([], ["--full"]):
        scratch.forge("build", *options)
        assert scratch.rows("SELECT v, count(*) FROM s GROUP BY v ORDER BY v") == [
            ("1.parquet", rows - 4),
            ("small", 4),
        ]
    assert scratch.project.verify().ok
