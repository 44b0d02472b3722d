SELECT
    make_date(f.year, f.month, f.day) AS flight_date,
    f.carrier,
    f.flight,
    f.origin,
    f.dest,
    f.tailnum,
    f.distance,
    f.dep_delay IS NULL AS cancelled,
    f.arr_delay,
    f.arr_delay > $late_after AS late,
    w.precip,
    CASE WHEN w.wind_speed <= $max_wind_speed THEN w.wind_speed END AS wind_speed
FROM flights AS f
LEFT JOIN weather AS w USING (origin, time_hour)
