"""Resolves records into objects."""
