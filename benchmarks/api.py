"""The latency of the HTTP API, as a ratio to a minimal Starlette handler over an indexed DuckDB table.

Afterwards 20 clients read and act for a while, as builds run, and every answer is checked.
"""

import argparse
import http.client
import json
import random
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

import duckdb
import objects
from measure import FORGE, print_table, run, write

USES = """
action: visit
object: Customer@1
parameters: {times: integer}
set: {visits: visits + $times, email: "(visits + $times) || '@visits.org'"}
---
{role: app, objects: [Customer@1], actions: [visit]}
"""
ROUNDS, CLIENTS = 300, 20


def serve_minimal(table: str) -> None:
    """Serve the same three requests with no token, no role, no rule and no history."""
    import uvicorn
    from starlette.applications import Starlette
    from starlette.concurrency import run_in_threadpool
    from starlette.responses import Response
    from starlette.routing import Route

    from forge_dagster.web import listen, server_config

    database, local = duckdb.connect("minimal.duckdb"), threading.local()
    database.execute(f"CREATE OR REPLACE TABLE t AS FROM '{table}'; CREATE UNIQUE INDEX by_key ON t (number)")

    def answer(sql: str, *values: object) -> Response:
        local.cursor = getattr(local, "cursor", None) or database.cursor()
        rows = local.cursor.execute(sql, values).fetchall()
        names = [column[0] for column in local.cursor.description]
        items = [{"key": row[0], "properties": dict(zip(names, row, strict=True))} for row in rows]
        return Response(json.dumps({"items": items}, default=str), media_type="application/json")

    def read(request: Any) -> Response:
        return answer("FROM t WHERE number = ?", request.path_params["key"])

    async def search(request: Any) -> Response:
        town = (await request.json())["where"]["town"]["eq"]
        return await run_in_threadpool(answer, "FROM t WHERE town = ? ORDER BY number LIMIT 100", town)

    async def act(request: Any) -> Response:
        body = await request.json()
        update = "UPDATE t SET visits = visits + $1, email = (visits + $1) || '@visits.org' WHERE number = $2"
        return await run_in_threadpool(answer, update, body["parameters"]["times"], body["key"])

    routes = [
        Route("/api/v1/objects/Customer/search", search, methods=["POST"]),
        Route("/api/v1/objects/Customer/{key}", read),
        Route("/api/v1/actions/visit", act, methods=["POST"]),
    ]
    listener = listen("127.0.0.1", 0)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
    uvicorn.Server(server_config(Starlette(routes=routes))).run([listener])


class Client:
    """One connection that stays open. A fuller library would take longer than the minimal handler does."""

    def __init__(self, address: str, token: str) -> None:
        self._connection = http.client.HTTPConnection(urlsplit(address).netloc)
        self._headers = {"Authorization": f"Bearer {token}"}

    def call(self, path: str, body: object = None) -> Any:
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        self._connection.request(method, f"/api/v1{path}", content, self._headers)
        response = self._connection.getresponse()
        text = response.read()
        if response.status != 200:
            sys.exit(f"{path} gave {response.status}: {text!r}")
        return json.loads(text)


@contextmanager
def started(folder: Path, *command: str | Path) -> Iterator[str]:
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def requests_of(size: int, towns: list[str]) -> dict[str, Callable[[random.Random], tuple[str, object]]]:
    def key(chance: random.Random) -> str:
        return f"C{chance.randrange(size)}"

    return {
        "A read by key": lambda chance: (f"/objects/Customer/{key(chance)}", None),
        "A filtered page": lambda chance: (
            "/objects/Customer/search",
            {"where": {"town": {"eq": chance.choice(towns)}}},
        ),
        "An action": lambda chance: ("/actions/visit", {"key": key(chance), "parameters": {"times": 1}}),
    }


def median_latencies(clients: list[Client], request: Callable[[random.Random], tuple[str, object]]) -> list[float]:
    """The servers take turns, so that whatever else the machine does slows both."""
    chance, times = random.Random(1), [[] for _ in clients]
    for _ in range(ROUNDS):
        path, body = request(chance)
        for client, own in zip(clients, times, strict=True):
            start = time.perf_counter()
            client.call(path, body)
            own.append(time.perf_counter() - start)
    return [statistics.median(own) * 1000 for own in times]


def work(client: Client, number: int, town: str, until: float) -> int:
    """Act on one object and read it back, and page through a town. Exit if anything is of two states."""
    key, count = f"C{number}", 0
    expected = client.call("/actions/visit", {"key": key, "parameters": {"times": 0}})["set"]["visits"]
    while time.monotonic() < until:
        expected += 1
        client.call("/actions/visit", {"key": key, "parameters": {"times": 1}})
        read = client.call(f"/objects/Customer/{key}")["properties"]
        search = {"where": {"town": {"eq": town}}, "select": ["town"]}
        first = client.call("/objects/Customer/search", search | {"limit": 2})
        second, again = (client.call("/objects/Customer/search", search | {"page": first["next_page"]}) for _ in "12")
        if (read["visits"], read["email"]) != (expected, f"{expected}@visits.org") or second != again:
            sys.exit(f"Mixed state: {read}, after {expected} visits.")
        count += 5
    return count


def under_load(folder: Path, size: int, connect: Callable[[], Client], town: str, seconds: int) -> None:
    until, builds = time.monotonic() + seconds, 0
    with ThreadPoolExecutor(CLIENTS) as pool:
        counts = [pool.submit(work, connect(), number, town, until) for number in range(CLIENTS)]
        while time.monotonic() < until:
            builds += 1
            objects.deliver(folder, size, builds)
            run(folder, FORGE, "build")
    total = sum(count.result() for count in counts)
    print(f"{CLIENTS} clients made {total:,} requests during {builds} builds, with no error and no mixed state.")


def main(folder: Path, size: int, seconds: int) -> None:
    write(folder, {**objects.PROJECT, "ontology/uses.yaml": USES})
    objects.deliver(folder, size, 0)
    run(folder, FORGE, "build")
    run(folder, FORGE, "query", "FROM objects.Customer", "--output", "objects.parquet")
    towns = [
        town for (town,) in duckdb.sql(f"SELECT DISTINCT town FROM '{folder}/objects.parquet' ORDER BY 1").fetchall()
    ]
    token = subprocess.check_output([FORGE, "token", "create", "app", "--role", "app"], cwd=folder, text=True).strip()
    with (
        started(folder, sys.executable, Path(__file__).resolve(), "--minimal", "objects.parquet") as minimal,
        started(folder, FORGE, "serve", "--port", "0", "--rate-limit", "100000") as address,
    ):
        # The server loads the objects in the background.
        time.sleep(size / 50_000)
        clients = [Client(address, token), Client(minimal, token)]
        kinds = list(requests_of(size, towns).items())
        kinds += [(f"{name} after {ROUNDS} actions", request) for name, request in kinds[:2]]
        rows = [(name, *median_latencies(clients, request)) for name, request in kinds]
        print_table(["Request", "FORGE, ms", "Minimal, ms", "Ratio"], ([*row, row[1] / row[2]] for row in rows))
        if seconds:
            under_load(folder, size, lambda: Client(address, token), towns[0], seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objects", type=int, nargs="?", default=1_000_000)
    parser.add_argument("--seconds", type=int, default=60, help="How long the 20 clients work.")
    parser.add_argument("--minimal", metavar="FILE", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.minimal:
        serve_minimal(options.minimal)
    else:
        with TemporaryDirectory() as temporary:
            main(Path(temporary), options.objects, options.seconds)
