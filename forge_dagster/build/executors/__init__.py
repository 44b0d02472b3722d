"""Executors decide where the heavy work of a step runs: in this process, or in Spark's tasks."""
