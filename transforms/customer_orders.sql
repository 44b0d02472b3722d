SELECT o.order_no, c.customer_no, o.sku, o.quantity, o.amount, o.ordered_at
FROM orders AS o
LEFT JOIN customers AS c USING (customer_no)
