SELECT
    date_trunc('month', d.flight_date)::DATE AS month,
    a.name AS airline,
    count(*) AS flights,
    count(*) FILTER (d.cancelled) AS cancelled,
    count(*) FILTER (d.late) AS late,
    median(d.arr_delay) AS median_delay
FROM departures AS d
JOIN airlines AS a USING (carrier)
GROUP BY ALL
