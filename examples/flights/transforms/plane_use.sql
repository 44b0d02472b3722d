SELECT
    p.tailnum,
    p.manufacturer,
    p.model,
    p.seats,
    coalesce(u.flights, 0) AS flights,
    u.last_flight
FROM planes AS p
LEFT JOIN (
    SELECT tailnum, count(*) AS flights, max(flight_date) AS last_flight
    FROM departures
    WHERE NOT cancelled
    GROUP BY tailnum
) AS u USING (tailnum)
