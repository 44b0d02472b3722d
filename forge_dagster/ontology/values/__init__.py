"""Converts single values to the type and unit of a property."""
