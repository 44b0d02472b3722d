"""Lineage: which columns a column is made from, and which rows a row.

Column lineage is worked out from recipes, so the same code serves the working tree and any stored state.

- `flows` turns one recipe into edges between columns, and `graph` joins those of a whole project.
- `project_lineage` is the place to start. It holds the graph of a compiled project.
- `field_names` reads names such as `address.zip`, since lineage and markings follow the fields of structs.
- `markings` spreads markings along the graph, and `impact` answers `forge lineage` and `forge impact`.

Row lineage serves `forge trace`. `provenance` finds the stored states that a table was made from. `row_tracing` and
`python_trace` then follow `traced_rows` back through one SQL or Python transform.
"""
