SELECT DISTINCT tailnum, carrier
FROM flights
WHERE tailnum IS NOT NULL
