"""`forge erase`. `erase.py` is the command, and `records.py` and `rows.py` find out what belongs to an object.

The package `erasure` then removes that from the store.
"""
