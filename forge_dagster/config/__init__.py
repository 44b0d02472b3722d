"""Reads YAML and text files with their line numbers, and holds the `Spec` base class and the general settings."""
