"""Works out from a SELECT how its result changes when its inputs change, so that a build computes only that.

**Idea.** A query is split into a tree of relations: its inputs, its SELECTs and its set operations. Each relation can
give all its rows before and after, the rows for some keys only, and its *change*: rows with a weight, which counts the
copies added or, if negative, removed. It gets these by running the user's own SQL with other tables in the place of
those that it names. So nothing here has to know what an expression or an aggregate means.

**Invariant.** For every relation, old rows + change = new rows, where only identical rows cancel. If that cannot be
guaranteed, NotIncrementalError names the obstacle and the table is built in full.

Read the modules in this order:

    update           the entry point: brings a stored result up to date
    relation         what every relation can tell
    analysis         splits a query into relations
    template         a query whose tables can be swapped for others
    select           one SELECT, helped by `scope` (its names), `grouping` (its keys) and `joins` (its FROM clause)
    change_terms     the change of a FROM and WHERE clause
    set_operations   UNION, INTERSECT, EXCEPT and DISTINCT
    running_totals   a shortcut for sums and counts
    distribution     uses the same relations to split a full build among Spark tasks
"""
