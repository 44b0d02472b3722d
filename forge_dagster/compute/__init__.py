"""Where a build's table-sized work runs: in this process, or in Spark's tasks."""
