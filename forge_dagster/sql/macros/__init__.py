"""SQL macros: the project's CREATE MACRO statements, which transforms and expressions may call.

DuckDB never learns of them. Each call is replaced by the macro's body while the project is compiled. So lineage,
incremental builds, Spark and the ban on side effects work on plain SQL, and a stored recipe needs no macro file.

    definitions    reads a file of macros
    substitution   puts a call's arguments into a body, as DuckDB's binder would
    expansion      does that for all calls in a query, and keeps track of the line that each part comes from
"""
