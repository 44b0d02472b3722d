SELECT
    c.customer_no,
    nullif(concat_ws(' ', trim(c.first_name), trim(c.last_name)), '') AS name,
    lower(trim(c.email)) AS email,
    c.city,
    coalesce(r.region, 'Other') AS region,
    c.since
FROM crm_customers AS c
LEFT JOIN regions AS r USING (country)
