"""Works out which input columns each column of a query's result depends on, from the query's syntax tree alone.

Start with `queries`, which has the entry points, and `edges`, which has their result. Below these:

    analysis       turns a syntax tree into a graph of relations
    relations      the classes of that graph
    scope          the columns that one expression uses
    select_items   select lists, GROUP BY, ORDER BY and DISTINCT
    fields         the routes between the fields of structs
    pivots         PIVOT and UNPIVOT
    equalities     what follows from a condition such as `a.x = b.y`

The package `forge_dagster.lineage` joins the results into the graph of a whole project.
"""
