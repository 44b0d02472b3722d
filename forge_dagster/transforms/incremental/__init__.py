"""Works out from a SELECT how its result changes when its inputs change, so that a build computes only that.

**Idea.** A query is split into a tree of relations: its inputs, its SELECTs and its set operations. Each relation can
give all its rows before and after, the rows for some keys only, and its *change*: rows with a weight, which counts the
copies added or, if negative, removed. It gets these by running the user's own SQL with other tables in the place of
those that it names. So nothing here has to know what an expression or an aggregate means.

**Invariant.** For every relation, old rows + change = new rows, where only identical rows cancel. If that cannot be
guaranteed, NotIncrementalError names the obstacle and the table is built in full.

Read the modules in this order:

    builder          the entry point: updates a query's table, or builds it in full
    costs            chooses between the two
    update           brings one stored result up to date
    relation         what every relation can tell
    analysis         splits a query into relations
    template         a query whose tables can be swapped for others
    select           one SELECT, helped by `scope` (its names), `grouping` (its keys) and `joins` (its FROM clause)
    change_terms     the change of a FROM and WHERE clause
    partners         cuts its large tables down to the rows that a change can meet, along its `links`
    inputs           the relation of a stored table, which shares these slices with other steps
    set_operations   UNION, INTERSECT, EXCEPT and DISTINCT
    limit            ORDER BY with LIMIT, helped by `sort_columns`
    pivots           PIVOT and UNPIVOT
    ties             checks that ASOF JOINs and correlated subqueries have one right answer
    running_totals   a shortcut for sums, counts, minima and maxima
    top_rows         a shortcut for the latest rows of each key
    stages           stores what lies below a LIMIT, an average or another step that has no cheap change
    distribution     uses the same relations to split a full build among Spark tasks
"""
