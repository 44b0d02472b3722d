-- More queries in the form of queries.sql. They try the ways in which a query is split into stored stages.

-- limit by what is not shown
SELECT a AS b, b AS a FROM t ORDER BY c + t.a DESC NULLS FIRST, b, 2 LIMIT 3 OFFSET 1;
-- limit over a star with changes
SELECT * REPLACE (-a AS a) FROM t ORDER BY a, t.b DESC, c LIMIT 4;
-- top groups
SELECT t.a, avg(u.b) AS m FROM t JOIN u USING (c) GROUP BY t.a ORDER BY count(*) DESC, t.a LIMIT 2;
-- top of distinct rows
SELECT DISTINCT a + 1, b FROM t ORDER BY a + 1 DESC, b LIMIT 3;
-- top of a union
SELECT a, b FROM t UNION ALL SELECT c, a FROM u ORDER BY b DESC, 1 LIMIT 4;
-- top of the latest rows
SELECT DISTINCT ON (a) a, b FROM t ORDER BY a DESC, b DESC LIMIT 2;
-- top rows, joined
SELECT t.a, top.b FROM t JOIN (FROM u ORDER BY ALL LIMIT 2) top USING (a);
-- limit with ties, full: LIMIT
SELECT a, b, c FROM t ORDER BY a IS NULL LIMIT 2;
-- limit of any rows, full: LIMIT
SELECT count(*) AS n FROM (FROM t LIMIT 2);
-- share of the total
SELECT a, sum(b) / sum(sum(b)) OVER () AS share, rank() OVER (ORDER BY median(c)) AS r FROM t GROUP BY a;
-- cube with every kind of total
SELECT a, b % 2 AS odd, grouping(a, b % 2) AS g, count(*), count(DISTINCT c), avg(c), min(a), stddev(b) FROM t GROUP BY CUBE (1, odd) HAVING count(c) <> 1;
-- grouping sets of medians
SELECT a, b, median(c) AS m FROM t WHERE c > 0 GROUP BY GROUPING SETS ((a), (b), ());
-- totals over all rows
SELECT sum(a) / sum(b) AS ratio, avg(c), avg(c * 0.25) FILTER (a > 0), var_pop(b * 1.5), bool_or(a > 2), count(DISTINCT b) FROM t HAVING count(*) > 1;
-- a median over all rows
SELECT median(a) AS m, sum(b / 2) AS s FROM t WHERE c > 0;
-- an alias that hides a column of HAVING
SELECT a % 2 AS a, sum(b) AS b FROM t GROUP BY a HAVING a > 0 AND b > 1 AND sum(b) < 9;
-- an alias that hides part of a key
SELECT sum(b) AS a, count(*) AS n FROM t GROUP BY a + 1 HAVING a + 1 > 2;
-- a constant among the groups
SELECT 1 AS one, avg(a) AS m FROM t GROUP BY 1;
-- a constant beside GROUP BY ALL
SELECT 1 AS one, avg(a) AS m FROM t GROUP BY ALL;
-- a subquery over the groups
SELECT a, avg(b) + (SELECT count(*) FROM u WHERE u.a = 1) AS m FROM t GROUP BY a HAVING sum(c) * 4 > (SELECT sum(c) FROM t);
-- enums as keys and extremes
SELECT (['z', 'y', 'x'])[a]::ENUM('z', 'y', 'x') AS e, max((['z', 'y', 'x'])[b]::ENUM('z', 'y', 'x')) AS m FROM t GROUP BY e ORDER BY e LIMIT 2;
-- groups that cannot be stored
SELECT avg(b) AS m FROM t GROUP BY to_days(a);
-- groups of the rows above average
SELECT a, count(*) AS n FROM t WHERE b > (SELECT avg(b) FROM t) AND NOT EXISTS (FROM u WHERE u.c = t.c) GROUP BY a;
-- the best group
WITH g AS (SELECT a, sum(b) AS s FROM t GROUP BY a) SELECT g.a, u.c FROM g JOIN u USING (a) WHERE s = (SELECT max(s) FROM g);
-- pivot with several aggregates
SELECT * FROM (SELECT a, b, c, b % 2 AS odd FROM t) PIVOT (count(*), avg(b) AS m FOR a IN (0, 1 AS one) odd IN (1)) p WHERE c > 0;
-- pivot of lists
PIVOT (FROM t WHERE b > 0) ON a IN (0, 1) USING list(b ORDER BY b) GROUP BY c;
-- pivot by the values in the data
PIVOT (FROM t UNION ALL SELECT 1, 1, 1) ON a USING sum(b) GROUP BY c ORDER BY c;
-- pivot by the values in the data, with several aggregates
WITH w AS (FROM t UNION ALL SELECT 1, 1, 1) PIVOT w ON a % 2, /* on */ b IN (1, 2 AS two) USING count(*), avg(b) AS m, max(a + 1);
-- pivot that only counts
PIVOT (SELECT a, u.b FROM t JOIN u USING (a) UNION ALL SELECT 1, 1) ON CASE WHEN a IN (1, 2) THEN 'low' ELSE 'other' END;
-- pivot by the values in the data in a subquery, full: PIVOT
SELECT count(*) AS n FROM (PIVOT (FROM t UNION ALL SELECT 1, 1, 1) ON a USING sum(b) GROUP BY c);
-- unpivot
SELECT name, sum(value) AS s FROM (UNPIVOT t ON a, b) GROUP BY name;
-- recursion over groups
WITH RECURSIVE g AS (SELECT DISTINCT a FROM t), r(n) AS (FROM g UNION SELECT n + 1 FROM r WHERE n < 4) FROM r;
-- the first of sorted distinct rows, full: relies on the order
SELECT a, avg(b) AS m FROM t WHERE a IN (FROM (SELECT DISTINCT a FROM t ORDER BY a DESC) LIMIT 2) GROUP BY a;
-- the first of a sorted union, full: relies on the order
SELECT avg(a) AS m FROM (FROM (SELECT a FROM t UNION SELECT b FROM u ORDER BY 1 DESC) LIMIT 2);
-- a list of sorted distinct rows, full: relies on the order
SELECT a, list(b) AS all_b FROM (SELECT DISTINCT a, b FROM t ORDER BY b DESC) GROUP BY a;
-- a field that is named after a key
SELECT a, to_json(struct_pack(a, m := avg(b)))::TEXT AS j FROM t GROUP BY a;
-- HAVING on an alias that hides a column
SELECT a, sum(b) AS b FROM t WHERE c >= (SELECT max(c) - 1 FROM t) GROUP BY ALL HAVING b > 2;
-- first rows that become several
SELECT a, b, c, generate_subscripts([b, c], 1) AS i FROM t QUALIFY row_number() OVER (PARTITION BY a ORDER BY b, c) <= 2;
-- a call with a dot above groups
SELECT a + 5 AS a, a.abs() AS n, avg(b) AS m FROM t GROUP BY a;
-- a call with a dot in the order of first rows
SELECT c, a, -a AS b FROM t QUALIFY row_number() OVER (PARTITION BY c ORDER BY b.abs(), a) = 1;
-- totals with a dot
SELECT a, b.sum() AS s, c.max() AS n FROM t GROUP BY a;
-- a key that grouping sets spell in two ways, full: GROUPING SETS
SELECT a, b, sum(c) AS s FROM t GROUP BY GROUPING SETS ((t.a, b), (a), ());
-- a rounded deviation
SELECT a, round(stddev_pop(b * 0.03), 2) AS d, var_pop(c) AS v FROM t WHERE b IS NOT NULL GROUP BY a, b // 2, c;
-- nothing but constants in GROUP BY ALL
SELECT 1 AS one FROM t GROUP BY ALL ORDER BY 1 LIMIT 3;
-- a constant with a lambda in GROUP BY ALL, full: keys
SELECT list_transform([1], lambda x: x + 1) AS one, avg(a) AS m FROM t WHERE a > 2 GROUP BY ALL;
-- recursion under an input's name, full: a recursive CTE
WITH RECURSIVE u AS (SELECT * FROM t UNION SELECT * FROM u WHERE a < 2) SELECT * FROM u;
-- a key that is a call with a dot
SELECT a.abs() AS k, avg(b) AS m FROM t GROUP BY ALL;
