"""Compiles a project into steps, runs those that are stale, and publishes their results.

Start with `runner.py`. `compiler.py` makes the steps, and `publisher.py` builds one.
"""
