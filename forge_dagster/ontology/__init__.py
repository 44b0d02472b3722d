"""Compiles object types and their mappings to SQL."""
