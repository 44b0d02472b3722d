"""Writes a dbt manifest by hand, for the cases that need no real dbt or are for a warehouse."""

import json
import re

from projects import Scratch

from forge_dagster.dbt_import.importer import import_project


class DbtProject:
    def __init__(self, folder, adapter="duckdb", quote='"'):
        self.files, self.adapter, self.quote = Scratch(folder), adapter, quote
        self.nodes, self.macros = {}, {}

    def relation(self, name):
        return ".".join(f"{self.quote}{part}{self.quote}" for part in ("db", "main", name))

    def add(self, kind, name, sql="", compiled=None, **fields):
        """In the SQL, <name> is a ref. Without `compiled`, it holds no other Jinja."""
        parents = [self.id_of(parent) for parent in re.findall(r"<(\w+)>", sql) if parent != name]
        self.nodes[f"{kind}.p.{name}"] = {
            "unique_id": f"{kind}.p.{name}",
            "resource_type": kind,
            "name": name,
            "package_name": "p",
            "database": "db",
            "schema": "main",
            "relation_name": self.relation(name),
            "config": {"materialized": "table"},
            "raw_code": re.sub(r"<(\w+)>", r"{{ ref('\1') }}", sql),
            "compiled_code": re.sub(r"<(\w+)>", lambda ref: self.relation(ref[1]), compiled or sql),
            "depends_on": {"nodes": parents, "macros": list(self.macros)},
            **fields,
        }
        return self

    def id_of(self, name):
        return next(key for key, node in self.nodes.items() if node["name"] == name)

    def model(self, name, sql, compiled=None, **fields):
        return self.add("model", name, sql, compiled, **fields)

    def seed(self, name, content, **config):
        self.files.write({f"seeds/{name}.csv": content})
        return self.add("seed", name, original_file_path=f"seeds/{name}.csv", config=config)

    def test(self, kind, on, config=None, **arguments):
        namespace, _, name = kind.rpartition(".")
        metadata = {"name": name, "namespace": namespace or None, "kwargs": arguments}
        fields = {"test_metadata": metadata, "attached_node": self.id_of(on), "config": config or {}}
        return self.add("test", f"{name}_{len(self.nodes)}", f"select * from <{on}> where false", **fields)

    def save(self):
        metadata = {"project_name": "p", "adapter_type": self.adapter}
        manifest = {"metadata": metadata, "nodes": self.nodes, "macros": self.macros}
        return self.files.write({"target/manifest.json": json.dumps(manifest).encode()}).root

    def import_into(self, scratch):
        """Returns the report of each node by its name."""
        return {node.name: node for node in import_project(scratch.root, self.save(), lambda _: None).nodes}
