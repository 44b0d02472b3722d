SELECT
    o.ordered_on,
    coalesce(c.region, 'Unknown') AS region,
    count(*) AS orders,
    sum(o.amount) AS revenue
FROM orders AS o
LEFT JOIN customers AS c USING (customer_no)
GROUP BY ALL
