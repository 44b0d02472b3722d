"""Writes project files for the user: the example, a new source, a CI workflow, and JSON Schemas for editors."""
