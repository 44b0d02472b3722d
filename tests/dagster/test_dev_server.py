"""Against a real `dagster dev`, with its daemon and run launcher."""

import json
import os
import shutil
import signal
import socket
import subprocess
import urllib.request

import pytest
from projects import BIN, ORDERS, REPOSITORY, until

CHECK = """{ assetNodeOrError(assetKey: {path: ["sales"]}) { ... on AssetNode {
    assetMaterializations { metadataEntries { label ... on IntMetadataEntry { intValue } } }
    assetChecksOrError { ... on AssetChecks { checks {
        name executionForLatestMaterialization { status evaluation { description } } } } } } } }"""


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

    def unsynced(self):
        nodes = self.ask("{ assetNodes { assetKey { path } staleStatus } }")
        return [node["assetKey"]["path"] for node in nodes if node["staleStatus"] == "STALE"]


@pytest.fixture
def dev(shop, tmp_path):
    for name in ("definitions.py", "workspace.yaml", "dagster.yaml"):
        shutil.copy(REPOSITORY / name, shop.root)
    shop.build()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if name != "DAGSTER_HOME"}
    with (tmp_path / "dagster.log").open("w") as log:
        # It may ignore SIGTERM, so it gets a process group of its own.
        command = [BIN / "dagster", "dev", "--port", str(port)]
        server = subprocess.Popen(
            command, cwd=shop.root, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    yield Dev(port)
    os.killpg(server.pid, signal.SIGKILL)
    server.wait()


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

    ticks = '{ sensorsOrError(repositorySelector: {repositoryName: "__repository__", repositoryLocationName: "acme"})'
    ticks += " { ... on Sensors { results { name sensorState { ticks(limit: 3) { skipReason } } } } } }"
    until(lambda: "Waiting for a change that mends sales" in str(dev.ask(ticks)))
    assert len(dev.runs()) == 2
