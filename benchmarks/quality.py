"""Pairwise precision, recall and F1 on labelled records, with no hint but the kinds of comparison."""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
from measure import FORGE, print_table, run, write


def project(sources: Sequence[str], match: Mapping[str, Any]) -> dict[str, str]:
    properties = {name: {"type": "text"} for name in ("thing", *match["compare"])}
    documents = [{"object": "Thing", "key": "thing", "properties": properties, "identity": {"match": match}}]
    feeds = {name: name for name in match["compare"]}
    documents += [
        {"mapping": name, "object": "Thing", "reads": name, "key": "unique_id", "properties": feeds} for name in sources
    ]
    return {
        "forge.yaml": json.dumps(
            {"name": "match", "sources": {s: {"path": f"landing/{s}/*.parquet"} for s in sources}}
        ),
        "ontology/thing.yaml": "\n---\n".join(map(json.dumps, documents)),
    }


def pairwise(table: str) -> tuple[float, float, float]:
    """The table's two columns are each record's true cluster and the one that was found."""
    real, found, right = (
        duckdb.sql(
            f"SELECT sum(n * (n - 1) // 2) FROM (SELECT count(*) AS n FROM {table} t(a, b) GROUP BY {by})"
        ).fetchall()[0][0]
        for by in ("a", "b", "a, b")
    )
    return right / max(found, 1), right / real, 2 * right / (found + real)


def measure(folder: Path, records: Path, truth: Path, compare: Mapping[str, str], distinct: bool) -> None:
    rows = f"read_csv('{records}', all_varchar = true)"
    sources = [name for (name,) in duckdb.sql(f"SELECT DISTINCT source FROM {rows} ORDER BY 1").fetchall()]
    write(folder, project(sources, {"compare": compare, **({"distinct_within": sources} if distinct else {})}))
    for name in sources:
        (folder / "landing" / name).mkdir(parents=True)
        duckdb.sql(f"FROM {rows} WHERE source = '{name}'").write_parquet(f"{folder}/landing/{name}/0.parquet")
    run(folder, FORGE, "build")
    run(folder, FORGE, "query", "FROM identity.Thing", "--output", "found.parquet")
    found = f"(SELECT record[instr(record, ':') + 1:] AS unique_id, object FROM '{folder}/found.parquet')"
    both = f"read_csv('{truth}', all_varchar = true) JOIN {found} USING (unique_id)"
    print_table(
        ["Precision", "Recall", "F1"], [[f"{each:.3f}" for each in pairwise(f"(SELECT cluster, object FROM {both})")]]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path, help="A CSV file with unique_id, source and the compared columns.")
    parser.add_argument("truth", type=Path, help="A CSV file with unique_id and cluster.")
    parser.add_argument("compare", nargs="+", metavar="COLUMN=KIND")
    parser.add_argument("--distinct", action="store_true", help="No source holds duplicates.")
    given = parser.parse_args()
    with TemporaryDirectory() as temporary:
        kinds = dict(each.split("=") for each in given.compare)
        measure(Path(temporary), given.records, given.truth, kinds, given.distinct)
