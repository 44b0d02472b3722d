"""Compiles a project into steps, runs those that are stale, and publishes their results."""
