"""The CPU time of matching generated people, beside plain Splink with the same comparisons and blocks."""

import argparse
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
from measure import FORGE, print_table, run, write
from quality import pairwise, project

from forge_dagster.ontology.matching.comparisons import MACROS
from forge_dagster.ontology.matching.features import (
    compared_fields,
    normalize_sql,
    term_frequencies_sql,
    with_tokens_sql,
)
from forge_dagster.ontology.matching.scoring import splink_settings
from forge_dagster.ontology.matching.spec import Match
from forge_dagster.ontology.matching.training.trainer import default_weights
from forge_dagster.sql.engine import Engine
from forge_dagster.store.warehouse.base import Warehouse

COMPARE = {"first": "name", "last": "name", "born": "date", "street": "address", "postcode": "code"}
BLOCKS = [["first", "last"], ["born"], ["postcode"], ["street"], ["last", "postcode"]]
SPLINK = """
import json, duckdb
from splink import DuckDBAPI, Linker, block_on
given = json.load(open("splink.json"))
connection = duckdb.connect()
connection.execute(given["prepare"])
settings = {**given["settings"], "blocking_rules_to_generate_predictions": [block_on(*b) for b in given["blocks"]]}
linker = Linker(DuckDBAPI(connection).register("records"), settings, log_level=None)
linker.training.estimate_probability_two_random_records_match([block_on("f0", "f1", "f2")], recall=0.6)
linker.training.estimate_u_using_random_sampling(max_pairs=1e6, seed=1)
for column in ("f2", "f4"):
    linker.training.estimate_parameters_using_expectation_maximisation(block_on(column), True)
pairs = linker.inference.predict(threshold_match_probability=0.5)
clusters = linker.clustering.cluster_pairwise_predictions_at_threshold(pairs, 0.9)
connection.execute(f"COPY (SELECT person, cluster_id FROM {clusters.physical_name}) TO 'splink.parquet'")
"""


def deliver(folder: Path, size: int, start: int, end: int) -> None:
    """Every fourth record repeats an earlier person. Names are skewed, and a tenth of all values has an error."""

    def word(seed: str, choices: int) -> str:
        number = f"floor(pow(hash(person, '{seed}') % 100000 / 100000, 2) * {choices})::INTEGER"
        letters = f"hash({number}, '{seed}')::TEXT"
        return f"translate(({letters})[2:9], '0123456789', 'aeinrstlmo')"

    def spoilt(value: str, name: str) -> str:
        lot = f"hash(n, '{name}') % 40"
        return (
            f"CASE WHEN {lot} = 0 THEN NULL WHEN {lot} < 4 THEN ({value})[:2] || '1' || ({value})[4:] ELSE {value} END"
        )

    values = {
        "first": word("first", 3000),
        "last": word("last", size // 5),
        "born": "(DATE '1940-01-01' + (hash(person, 'born') % 25000)::INTEGER)::TEXT",
        "street": f"{word('street', size // 10)} || 'str. ' || (1 + hash(person, 'house') % 80)",
        "postcode": "(10000 + hash(person, 'postcode') % 8000)::TEXT",
    }
    picks = ", ".join(f"{spoilt(value, name)} AS {name}" for name, value in values.items())
    people = f"SELECT n, if(n % 4 = 3, hash(n) % n // 4 * 4, n)::BIGINT AS person FROM range({start}, {end}) t(n)"
    (folder / "landing/a").mkdir(parents=True, exist_ok=True)
    duckdb.sql(f"SELECT n AS unique_id, person, {picks} FROM ({people})").write_parquet(
        f"{folder}/landing/a/{start}.parquet"
    )


def plain_splink(folder: Path, size: int) -> float:
    fields = compared_fields(Match(compare=COMPARE))
    columns = {field.name: field.column for field in fields}
    given = ", ".join(f"{name} AS {column}_given" for name, column in columns.items())
    # The baseline is given its normalised values, so it does less than FORGE does.
    with Engine(Warehouse(folder)) as engine:
        rows = normalize_sql(engine, f"SELECT unique_id, person, {given} FROM '{folder}/landing/a/*.parquet'", fields)
        engine.execute(f"COPY ({rows}) TO '{folder}/rows.parquet'")
    prepare = f"""{MACROS} CREATE TABLE rows AS FROM 'rows.parquet';
        CREATE TABLE terms AS {term_frequencies_sql("rows", fields)};
        CREATE TABLE records AS {with_tokens_sql("rows", fields, "terms")}"""
    settings = splink_settings(fields, default_weights("Thing", fields, size))
    settings |= {"retain_matching_columns": False, "retain_intermediate_calculation_columns": False}
    blocks = [[columns[name] for name in block] for block in BLOCKS]
    write(folder, {"splink.json": json.dumps({"prepare": prepare, "settings": settings, "blocks": blocks})})
    return run(folder, sys.executable, "-c", SPLINK).cpu


def f1_of_forge(folder: Path) -> float:
    truth = "SELECT person, object FROM identity.Thing JOIN a ON record = 'a:' || unique_id"
    run(folder, FORGE, "query", truth, "--output", "forge.parquet")
    return pairwise(f"'{folder}/forge.parquet'")[2]


def speed(folder: Path, size: int = 50_000) -> None:
    rows = []
    for name, blocks in (("FORGE, the same blocks", {"block": BLOCKS}), ("FORGE, its own blocks", {})):
        own = write(folder / str(len(rows)), project(["a"], {"compare": COMPARE, **blocks}))
        deliver(own, size, 0, size)
        if not rows:
            plain = plain_splink(own, size)
            rows.append(["Plain Splink", 1.0, "", f"{pairwise(repr(f'{own}/splink.parquet'))[2]:.3f}"])
        first, f1 = run(own, FORGE, "build").cpu, f1_of_forge(own)
        deliver(own, size, size, size + 500)
        rows.append([name, first / plain, run(own, FORGE, "build").cpu / first, f"{f1:.3f}"])
    print(f"{size:,} records. Plain Splink took {plain:.1f} CPU seconds.\n")
    print_table(["", "First build, to Splink", "500 new records, to first", "F1"], rows)


def memory(folder: Path, size: int = 1_000_000) -> None:
    deliver(write(folder, project(["a"], {"compare": COMPARE})), size, 0, size)
    cost = run(folder, FORGE, "build")
    print_table(
        ["Records", "Peak resident GB", "CPU seconds", "F1"],
        [[size, cost.memory, cost.cpu, f"{f1_of_forge(folder):.3f}"]],
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts, nargs="+")
    for name in parser.parse_args().part:
        with TemporaryDirectory() as temporary:
            parts[name](Path(temporary))
