-- The shop sometimes submits one order twice, under two ids.
WITH submitted AS (
    SELECT *
    FROM shop_orders
    QUALIFY row_number() OVER (PARTITION BY order_no ORDER BY id DESC) = 1
)

SELECT
    order_no,
    customer_no,
    sku,
    quantity,
    amount,
    ordered_at,
    timezone($timezone, ordered_at)::DATE AS ordered_on
FROM submitted
WHERE status = 'paid' AND amount >= $min_amount
