"""Converts single values to the type and the unit of a property, and says why it refuses one.

Start with `conversion.py`. It leaves units to Pint in `units.py`, and geometries to Shapely in `geometry.py`.
"""
