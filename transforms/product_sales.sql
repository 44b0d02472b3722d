SELECT p.sku, sum(o.quantity) AS sold
FROM erp_products AS p
JOIN orders AS o USING (sku)
GROUP BY p.sku
