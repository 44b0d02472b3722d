-- Queries over t(a, b, c), u(a, d), s(k, p STRUCT(x, y), l LIST) and o, of which only the column a is known.
-- Each line after a query lists a column's edges: a way stands before each that carries no values, and ? marks "may
-- depend on". The line "rows" lists what decides which rows there are.

-- star
SELECT * FROM t WHERE c > 0;
a: t.a
b: t.b
c: t.c
rows: filter t.c

-- star with changes
SELECT t.* EXCLUDE (c) REPLACE (t.a + d AS a) RENAME (b AS e), u.* EXCLUDE (a) FROM t JOIN u ON t.c = u.a;
a: t.a u.d
e: t.b
d: u.d
rows: join t.c, join u.a

-- an inner join's using takes both columns
SELECT a FROM t JOIN u USING (a);
a: t.a u.a join t.a join u.a
rows: join t.a, join u.a

-- a left join's using takes the left column, and a full join both
SELECT a, (SELECT max(a) FROM t FULL JOIN u USING (a)) AS m FROM t LEFT JOIN u USING (a);
a: t.a join t.a join u.a
m: t.a u.a join t.a join u.a
rows: join t.a, join u.a

-- ctes, one of them under an input's name
WITH t(x, y) AS (SELECT b, c FROM t), v AS (SELECT x AS z FROM t WHERE y > 0) SELECT z FROM v;
z: t.b
rows: filter t.c

-- union by name
SELECT a, b FROM t UNION ALL BY NAME SELECT d AS b, a, 1 AS e FROM u;
a: t.a u.a
b: t.b u.d
e:
rows:

-- union by position, and except
SELECT a, b FROM t UNION ALL (SELECT d, a FROM u EXCEPT SELECT c, c FROM t);
a: t.a u.d
b: t.b u.a
rows: filter t.c, filter u.a, filter u.d

-- named windows
SELECT sum(a) OVER w AS s, rank() OVER (v ORDER BY a) AS r FROM t WINDOW w AS (PARTITION BY b ORDER BY c), v AS (PARTITION BY c);
s: t.a group t.b order t.c
r: group t.c order t.a
rows:

-- groups, filters and aliases
SELECT a + 1 AS x, sum(b) FILTER (c > 0) AS s, s * 2 AS twice, count(*) AS n FROM t GROUP BY ALL HAVING n > 1;
x: t.a
s: t.b filter t.c
twice: t.b filter t.c
n:
rows: group t.a

-- columns by pattern, list and lambda
SELECT max(COLUMNS('[ab]')) AS "top_\0", max(coalesce(*COLUMNS(['b', 'c']))) AS f, min(COLUMNS(lambda n: n > 'b')) FROM t;
top_a: t.a
top_b: t.b
f: t.b t.c
c: t.c
rows:

-- columns inside a subquery and in a filter
SELECT x_b FROM (SELECT COLUMNS(* EXCLUDE (c)) + c AS "x_\0" FROM t WHERE COLUMNS('a|b') > 0);
x_b: t.b t.c
rows: filter t.a, filter t.b

-- star like
SELECT * LIKE 'd%' FROM u;
d: u.d
rows:

-- pivot with values
PIVOT t ON a IN (1, 2) USING sum(b) GROUP BY c;
c: t.c
1: t.b filter t.a
2: t.b filter t.a
rows: group t.c

-- pivot with values from the data
SELECT c, "1_hi" AS x FROM (PIVOT t ON a USING max(b) AS hi, count(a) AS n);
c: t.c
x: t.b filter t.a
rows: group t.c

-- unpivot
UNPIVOT t ON b, c INTO NAME n VALUE v;
a: t.a
n:
v: t.b t.c
rows: filter t.b, filter t.c

-- an inner name hides the outer one, and another reaches it
SELECT (SELECT max(a + b) FROM u WHERE d = c) AS m FROM t WHERE EXISTS (FROM u WHERE u.a = t.a);
m: u.a t.b filter u.d filter t.c
rows: filter t.a, filter u.a

-- lambdas, chained calls and structs
SELECT [k + 1 FOR k IN l] AS e, k.abs() AS f, p.x AS g, s AS whole FROM s;
e: s.l
f: s.k
g: s.p
whole: s.k s.p s.l
rows:

-- the fields of a struct do not shift the columns behind them
SELECT unnest(p), k FROM s UNION ALL SELECT a, b, c FROM t;
x: s.p t.a
y: s.p t.b
k: s.k t.c
rows: join s.p

-- lateral
SELECT e, m FROM s, unnest(l) x(e), LATERAL (SELECT max(d) + k AS m FROM u WHERE a = e);
e: s.l filter s.l filter u.a
m: u.d s.k
rows: join s.l, filter s.l, filter u.a

-- recursion
WITH RECURSIVE r(x, y) AS (SELECT a, 0 FROM t UNION ALL SELECT d, x FROM r JOIN u ON a = y) FROM r;
x: t.a u.d
y: t.a u.d
rows: join u.a, join t.a, join u.d

-- the latest row
SELECT arg_max(a, b) AS x FROM (SELECT DISTINCT ON (c) a, b FROM t ORDER BY c, 2) QUALIFY row_number() OVER () = 1;
x: t.a order t.b
rows: group t.c, order t.c, order t.b

-- a column that only one input can have
SELECT z, b FROM o, t;
z: o.z
b: t.b
rows:

-- a position beside columns that are not known
SELECT x FROM (SELECT * FROM o) v(w, x);
x: ?o.a ?o.*
rows:

-- within group
SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY a) AS p, mode() WITHIN GROUP (ORDER BY b) AS m, c FROM t GROUP BY ALL;
p: t.a
m: t.b
c: t.c
rows: group t.c
