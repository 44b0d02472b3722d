-- Queries over t and u, each with columns a, b and c. A title that ends in "full: CAUSE" may be built in full
-- for that cause; all others must stay incremental.

-- projection and filter
SELECT a, b % 2 AS odd, a + c FROM t WHERE c > 0;
-- aliases used further on
SELECT a + 1 AS x, x * 2 AS y, count(*) AS n, n + 1 AS m FROM t WHERE x > 1 GROUP BY ALL;
-- an alias that shadows its column
SELECT a % 2 AS a, max(b) AS b FROM t GROUP BY a;
-- star with changes
SELECT * EXCLUDE (c) REPLACE (a % 2 AS a) FROM (FROM t QUALIFY rank() OVER (PARTITION BY a ORDER BY b) = 1);
-- unnest
SELECT a, unnest([b, c]) AS v, i FROM t, range(2) r(i);
-- inner join
SELECT t.a, u.b FROM t JOIN u ON t.a = u.a;
-- self join
SELECT x.a, y.c FROM t x JOIN t y ON x.b = y.a;
-- comma join on an inequality
SELECT t.a, u.a AS ua, max(u.b + t.b) AS m FROM t, u WHERE t.c < u.c GROUP BY 1, 2;
-- left joins in a chain
SELECT t.a, u.b, w.c FROM t LEFT JOIN u ON t.a = u.a LEFT JOIN t w ON w.b = u.b;
-- left join that looks for no match
SELECT t.* FROM t LEFT JOIN u USING (a) WHERE u.a IS NULL;
-- right join
SELECT a, t.b, u.c FROM t RIGHT JOIN u USING (a);
-- full join
SELECT a, t.b, u.c FROM t FULL JOIN u USING (a);
-- full joins in a chain
SELECT t.a, u.b, w.c FROM t FULL JOIN u ON t.a = u.a AND t.b > 0 FULL JOIN u w ON w.b IS NOT DISTINCT FROM t.b;
-- join with a nested side
SELECT t.a, u.b, w.c FROM t LEFT JOIN (u LEFT JOIN t w ON u.c = w.c) ON t.a = u.a;
-- natural, semi and anti joins
SELECT * FROM t NATURAL LEFT JOIN (SELECT a, b AS d FROM u) SEMI JOIN u s ON s.b = t.b ANTI JOIN u n ON n.c = t.a;
-- join with an aggregate
SELECT t.a, t.b, g.n FROM t LEFT JOIN (SELECT a, count(*) AS n FROM u GROUP BY a) g ON g.a = t.a;
-- union all with different types
SELECT a, b FROM t UNION ALL SELECT a * 1.5, NULL FROM u;
-- union by name
SELECT a, b FROM t UNION BY NAME SELECT c, a FROM u;
-- except and intersect
(SELECT a, b FROM t EXCEPT ALL SELECT a, b FROM u) UNION ALL (SELECT b, c FROM t INTERSECT SELECT b, c FROM u);
-- distinct
SELECT DISTINCT a, b % 2 FROM t;
-- distinct over groups
SELECT DISTINCT count(*) AS n FROM t GROUP BY a;
-- sums and counts
SELECT a, sum(b) AS s, count(c) AS k, count(*) AS n, sum(c * 0.5) FILTER (b > 0) AS f FROM t GROUP BY a;
-- sums without a count of rows
SELECT t.a, sum(u.b - 1) AS s FROM t LEFT JOIN u ON t.c = u.c GROUP BY 1;
-- counts over all rows
SELECT count(*) AS n, count(b) AS k FROM t WHERE a IN (SELECT a FROM u);
-- any aggregate, and HAVING
SELECT a, median(b), count(DISTINCT c), list(b ORDER BY b), avg(c) FROM t GROUP BY a HAVING min(b) < 2;
-- groups whose key is not shown
SELECT min(b) AS low FROM t GROUP BY a % 2, c;
-- groups of groups
WITH g(k, n) AS (SELECT a, count(*) FROM t GROUP BY a) SELECT n, max(k) AS top FROM g GROUP BY n;
-- a CTE used twice, under an input's name
WITH t AS (SELECT a, max(b) AS b FROM t GROUP BY a) SELECT x.a, y.a AS other FROM t x JOIN t y ON x.b = y.b;
-- grouping sets with a shared key
SELECT a, b, sum(c) AS s FROM t GROUP BY a, ROLLUP (b);
-- windows
SELECT a, b, sum(c) OVER w AS running, rank() OVER (PARTITION BY a, c ORDER BY b) AS r FROM t WINDOW w AS (PARTITION BY a ORDER BY b);
-- latest rows
SELECT a, b AS c, b + 1 AS next FROM t WHERE c > 0 QUALIFY row_number() OVER (PARTITION BY a ORDER BY b DESC) <= 2;
-- best rows, with all their ties
FROM t QUALIFY rank() OVER (PARTITION BY a ORDER BY b) = 1;
-- best rows under swapped names
SELECT DISTINCT ON (b) a AS b, b AS a FROM t ORDER BY b, a DESC;
-- latest row, then a filter
SELECT a, c FROM (FROM t QUALIFY row_number() OVER (PARTITION BY a ORDER BY b DESC, c) = 1) WHERE c > 0;
-- latest row, then groups
SELECT c, count(*) AS n FROM (FROM t QUALIFY row_number() OVER (PARTITION BY a ORDER BY b DESC, c) = 1) GROUP BY c;
-- a window over groups
SELECT a, b, count(*) / sum(count(*)) OVER (PARTITION BY a) AS share FROM t GROUP BY a, b;
-- ranked groups, joined
SELECT u.*, top.b AS top FROM u JOIN (SELECT a, b, count(*) AS n FROM t GROUP BY a, b QUALIFY row_number() OVER (PARTITION BY a ORDER BY n DESC, b) = 1) top USING (a);
-- distinct on
SELECT DISTINCT ON (a) a, b FROM t ORDER BY a, b DESC;
-- in and not in
SELECT * FROM t WHERE a IN (SELECT a FROM u) OR b NOT IN (SELECT b FROM u WHERE c > 0);
-- in as a value
SELECT a, a IN (SELECT max(b) FROM u GROUP BY a) AS found, b > ALL (SELECT c FROM u) AS top FROM t;
-- exists and not exists
SELECT * FROM t WHERE EXISTS (FROM u WHERE u.a = t.a) AND NOT EXISTS (FROM t w WHERE w.a = t.a AND w.b > t.b);
-- exists within exists
SELECT * FROM t WHERE EXISTS (FROM u WHERE u.a = t.a AND NOT EXISTS (FROM t w WHERE w.b = u.b) AND u.c IN (SELECT c FROM t));
-- correlated scalar subquery
SELECT a, (SELECT count(*) FROM u WHERE u.b = t.b) AS n FROM t;
-- exists below groups
SELECT a, max(b) AS m FROM t WHERE EXISTS (FROM u LEFT JOIN t w ON u.c = w.c WHERE u.a = t.b AND w.a IS NULL) GROUP BY a;
-- sorted
SELECT a, b FROM t ORDER BY c;
-- limit
SELECT * FROM t ORDER BY ALL LIMIT 3;
-- running total
SELECT a, sum(b) OVER (ORDER BY a) AS s FROM t;
-- two partitions
SELECT count(*) OVER (PARTITION BY a) AS x, count(*) OVER (PARTITION BY b) AS y FROM t;
-- rollup
SELECT a, sum(b) AS s FROM t GROUP BY ROLLUP (a);
-- greatest
SELECT max(a) AS m FROM t;
-- least and greatest of groups
SELECT a, min(b) AS low, max(c) FILTER (b > 0) AS high FROM t GROUP BY a;
-- averages and variances
SELECT a, avg(b), mean(c::TINYINT), avg(b::DECIMAL(4,1)), variance(b), stddev_pop(c * 0.01), bool_and(b > 0) FROM t GROUP BY a;
-- above average
SELECT * FROM t WHERE a >= (SELECT max(a) FROM u);
-- lateral
SELECT t.a, x.m FROM t, LATERAL (SELECT max(b) AS m FROM u WHERE u.a = t.a) x;
-- lateral latest row
SELECT t.*, x.c AS latest FROM t LEFT JOIN LATERAL (SELECT c FROM u WHERE u.a = t.a AND u.b <= t.b ORDER BY b DESC, c LIMIT 1) x ON true;
-- lateral without a key, full: a LATERAL subquery
SELECT t.a, x.m FROM t, LATERAL (SELECT max(b) AS m FROM u WHERE u.a < t.a) x;
-- asof join
SELECT t.*, g.c AS latest FROM t ASOF LEFT JOIN (SELECT a, b, max(c) AS c FROM u GROUP BY ALL) g ON g.a = t.a AND t.b >= g.b;
-- asof join with using
SELECT a, t.c, g.b FROM t ASOF JOIN (SELECT DISTINCT a, b FROM u) g USING (a, b);
-- pivot
PIVOT t ON a IN (0, 1) USING sum(b) GROUP BY c;
-- recursion, full: a recursive CTE
WITH RECURSIVE r(n) AS (SELECT a FROM t UNION SELECT n + 1 FROM r WHERE n < 4) FROM r;
-- collation, full: COLLATE
SELECT count(*) AS n FROM t GROUP BY if(a > 1, 'x', 'X') COLLATE nocase;
-- relying on a subquery's order, full: relies on the order
SELECT a, first(b) AS low FROM (FROM t ORDER BY b) GROUP BY a;
