"""Transforms: the datasets that users compute from others, with one SELECT or with a Python function.

Start with `sql_step` or `python_step`. `compiler` makes these steps from a project's files.

- SQL: `query` builds a table from a query, with `incremental/` for updates and `input_partitions` for Spark.
- Python: `decorator` is `@transform`. `python_loader` imports the files, and `python_fingerprint` tells when their code
  has changed. `frames` converts the function's inputs and its result, and `python_recipe` records it for lineage.
- `unit_tests/` runs the tests that users write in NAME.yaml.
"""
