"""A new kind of place for deliveries needs one class in the ingest package, and no other change."""

import hashlib
from fnmatch import fnmatch
from typing import ClassVar

from receiver import receiver

from forge_dagster.ingest.landing import zone
from forge_dagster.ingest.landing.connector import Connector
from forge_dagster.pipeline.landing_file import LandingFile


class MemoryConnector(Connector):
    contents: ClassVar[dict[str, bytes]] = {}

    def handles(self, path):
        return path.startswith("memory://")

    def list_files(self, pattern):
        return [self.find(path) for path in self.contents if fnmatch(path, pattern)]

    def find(self, path):
        if (content := self.contents.get(path)) is None:
            return None
        return LandingFile(path, hashlib.sha256(content).hexdigest(), True, 0, 0, remote=content)

    def fetch(self, file, header_only):
        target = self._store.downloads.path / file.signature
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(file.remote)
        return target

    def content_digest(self, file):
        return file.signature


def test_a_source_can_take_deliveries_from_a_new_connector(scratch, monkeypatch):
    monkeypatch.setattr(zone, "REMOTE_CONNECTORS", [MemoryConnector, *zone.REMOTE_CONNECTORS])
    monkeypatch.setattr(MemoryConnector, "contents", {"memory://orders/1.csv": b"id,v\n1,a\n2,a\n"})
    scratch.source("path: 'memory://orders/*.csv', key: id").build()
    assert scratch.status() == {}
    MemoryConnector.contents["memory://orders/2.csv"] = b"id,v\n2,b\n"
    assert scratch.build()["s"].mode == "incremental"
    assert scratch.rows("FROM s ORDER BY id") == [("1", "a"), ("2", "b")]
    scratch.project.withdraw("s", "memory://orders/2.csv")
    with receiver() as server:
        scratch.write({"openlineage.yml": f"transport: {{type: http, url: '{server.url}'}}"}).build()
    assert {(each["namespace"], each["name"]) for _, event in server.posts for each in event["inputs"]} == {
        ("memory://orders", "*.csv")
    }
    assert scratch.rows("FROM s ORDER BY id") == [("1", "a"), ("2", "a")]
