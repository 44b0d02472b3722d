"""Against a real `dagster dev`, with its daemon and run launcher."""

import json
import os
import shutil
import signal
import socket
import subprocess
import urllib.request
from contextlib import contextmanager

import pytest
from office import OFFICE, serving
from projects import BIN, ORDERS, REPOSITORY, until
from receiver import receiver

CHECK = """{ assetNodeOrError(assetKey: {path: ["sales"]}) { ... on AssetNode {
    assetMaterializations { metadataEntries { label ... on IntMetadataEntry { intValue } } }
    assetChecksOrError { ... on AssetChecks { checks {
        name executionForLatestMaterialization { status evaluation { description } } } } } } } }"""

TICKS = """{ sensorsOrError(repositorySelector: {repositoryName: "__repository__", repositoryLocationName: "acme"}) {
    ... on Sensors { results { sensorState { ticks(limit: 3) {
        status skipReason error { message causes { message } } } } } } } }"""


class Dev:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def ask(self, query):
        request = urllib.request.Request(
            f"{self.url}/graphql", json.dumps({"query": query}).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as response:
            return next(iter(json.load(response)["data"].values()))

    def runs(self):
        return self.ask("{ runsOrError { ... on Runs { results { status assetSelection { path } } } } }")["results"]

    def row_count(self):
        latest = self.ask(CHECK)["assetMaterializations"][0]
        return next(entry["intValue"] for entry in latest["metadataEntries"] if entry["label"] == "dagster/row_count")

    def ticks(self):
        return str(self.ask(TICKS))

    def assets(self):
        return [node["assetKey"]["path"] for node in self.ask("{ assetNodes { assetKey { path } } }")]

    def unsynced(self):
        nodes = self.ask("{ assetNodes { assetKey { path } staleStatus } }")
        return [node["assetKey"]["path"] for node in nodes if node["staleStatus"] == "STALE"]


@contextmanager
def dagster_dev(project, tmp_path, **variables):
    for name in ("definitions.py", "workspace.yaml", "dagster.yaml"):
        shutil.copy(REPOSITORY / name, project.root)
    project.build()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if name != "DAGSTER_HOME"} | variables
    with (tmp_path / "dagster.log").open("w") as log:
        # It may ignore SIGTERM, so it gets a process group of its own.
        command = [BIN / "dagster", "dev", "--port", str(port)]
        server = subprocess.Popen(
            command, cwd=project.root, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield Dev(port)
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.fixture
def dev(shop, tmp_path):
    with dagster_dev(shop, tmp_path) as dev:
        yield dev


@pytest.mark.slow
def test_a_dropped_file_is_built_and_a_bad_one_turns_a_check_red(shop, dev):
    until(lambda: dev.row_count() == 2)
    assert (dev.runs(), dev.unsynced()) == ([], [])

    shop.write({"data/orders/2.csv": ORDERS + "4,1,1.00,paid\n"})
    until(lambda: dev.runs()[0]["status"] == "SUCCESS")
    assert {"/".join(key["path"]) for key in dev.runs()[0]["assetSelection"]} == {
        "raw/orders",
        "orders",
        "sales",
        "towns",
    }
    assert dev.row_count() == 3
    assert (shop.status(), dev.unsynced()) == ({}, [])

    shop.write({"data/orders/3.csv": ORDERS + "5,1,-1.00,paid\n"})
    until(lambda: dev.runs()[0]["status"] == "FAILURE")
    checks = {
        check["name"]: check["executionForLatestMaterialization"]
        for check in dev.ask(CHECK)["assetChecksOrError"]["checks"]
    }
    assert (checks["key"]["status"], checks["range_amount"]["status"]) == ("SUCCEEDED", "FAILED")
    assert "Staged data rejected" in checks["range_amount"]["evaluation"]["description"]
    assert dev.row_count() == 3

    until(lambda: "Waiting for a change that mends sales" in dev.ticks())
    assert len(dev.runs()) == 2


@pytest.mark.slow
def test_a_typo_fails_the_tick_new_assets_appear_and_materializing_all_is_two_runs(shop, dev):
    until(lambda: dev.row_count() == 2)
    shop.edit("transforms/sales.sql", "status", "state")
    until(lambda: "FAILURE" in dev.ticks())
    assert "transforms/sales.sql:3" in dev.ticks()

    files = {
        "transforms/dated.sql": "SELECT DATE '2024-05-01' AS day, id FROM sales",
        "transforms/dated.yaml": "partition_by: {column: day, every: year, start: 2024-01-01}",
    }
    shop.write(files).edit("transforms/sales.sql", "state = 'paid'", "status <> 'x'")
    until(lambda: dev.runs()[0]["status"] == "SUCCESS")
    until(lambda: ["dated"] in dev.assets())
    assert (dev.row_count(), dev.unsynced(), len(dev.runs())) == (3, [], 1)

    selection = ", ".join(f"{{path: {json.dumps(path)}}}" for path in dev.assets())
    parameters = f"{{assetSelection: [{selection}], allPartitions: true}}"
    dev.ask(f"mutation {{ launchPartitionBackfill(backfillParams: {parameters}) {{ __typename }} }}")
    backfills = "{ partitionBackfillsOrError { ... on PartitionBackfills { results { status } } } }"
    until(lambda: dev.ask(backfills)["results"][0]["status"] == "COMPLETED_SUCCESS")
    assert (len(dev.runs()), dev.unsynced()) == (1 + 2, [])


@pytest.mark.slow
def test_the_sensors_build_a_decision_from_the_console_and_deliver_its_webhook(scratch, tmp_path):
    action = "{action: move, object: Person@1, parameters: {to: text}, set: {town: $to}, notify: {url_env: HOOK}}"
    office = scratch.write(OFFICE).write({"ontology/move.yaml": action})
    # Only Dagster knows the receiver, so the console cannot deliver the message itself.
    with receiver() as hook, dagster_dev(office, tmp_path, HOOK=hook.url) as dev, serving(office) as console:
        form = console.get("/object/Person", key="P2").form("action", action="move")
        console.post("action", form, **{"set.to": "Wien"})
        until(lambda: dev.runs()[0]["status"] == "SUCCESS")
        assert "Wien" in console.get("/objects/Person").text
        until(lambda: office.project.outbox() == [])
    assert [body["set"] for _, body in hook.posts] == [{"town": "Wien"}]
