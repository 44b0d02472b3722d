SELECT carrier, dest, count(*) AS flights, min(time_hour) AS first_flight
FROM flights
GROUP BY carrier, dest
