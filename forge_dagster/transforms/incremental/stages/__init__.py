"""Splits a query into stages whose results are stored, where that makes its updates cheap or possible at all.

**Idea.** One changed row can affect every row of a ranking, a share of the total or a ROLLUP. But these are usually
computed from few groups, and the groups can be updated from the change:

    query:       SELECT city, avg(amount) AS mean FROM orders GROUP BY city ORDER BY mean DESC LIMIT 3
    stage 1:     SELECT city, sum(amount), count(amount), count(*) FROM orders GROUP BY city
    last stage:  SELECT city, <sum / count> AS mean FROM <stage 1> ORDER BY mean DESC LIMIT 3

Each stage is plain SQL over the inputs and the stages before it. The last one gives the dataset. The others are kept
as `auxiliary` tables of its state, so they are published, branched and rolled back with it.

**Invariant.** The last stage gives exactly the rows of the query, and each auxiliary table holds the rows of its stage.

    stage          one stage, and how all its rows are computed
    planner        chooses the stages during a full build, when it sees how large they are
    splits         splits one SELECT in two
    partials       computes aggregates from stored sums, counts, minima and maxima
    dynamic_pivot  splits a PIVOT whose columns come from the data
    running        brings the stages up to date
"""
