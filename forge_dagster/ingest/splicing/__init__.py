"""Turns a Parquet delivery into a data file of the raw table, without encoding its values again.

Most of the cost of writing Parquet lies in encoding and compressing. If a delivery's values are stored just as the raw
table needs them, its pages are copied byte for byte, and only what surrounds them is new:

    delivery   | id | city |                                         footer
    data file  | id | city | _file | _line | _arrived_at | _delivery | footer with field ids

Nothing that the delivery says about its values is taken on trust. Its statistics, indexes and Bloom filters are left
behind. The copy is decoded once, which finds damage and gives new statistics. Whatever is unusual raises
`CannotSpliceError`, and the caller then reads and writes the rows as for any other file.

Start with `splicer.py`. `columns.py` knows the types, `chunks.py` the pages, `summaries.py` the values, and
`structs.py` Parquet's metadata.
"""
