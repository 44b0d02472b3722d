"""The landing zone: the places where files wait until a build loads them.

Start with `zone.py`, which finds the files that are new. It reaches each kind of place through a `Connector`:
`folder.py` for this machine, `bucket.py` for S3 and `fetched.py` for what `forge fetch` has stored. Every build imports
this package, even one with nothing to do, so it must not import DuckDB or a client library at the top of a module.
"""
