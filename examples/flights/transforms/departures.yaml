description: Flights with the weather in their scheduled hour.
key: [flight_date, carrier, flight, origin]
partition_by: {column: flight_date, every: month, start: 2013-01-01}
expect:
  - range: {column: wind_speed, max: $max_wind_speed}
  - holds: NOT (cancelled AND late)
tests:
  - name: finds the right one of two readings in the repeated hour
    given:
      flights: [{flight: 1, origin: JFK, time_hour: 2013-11-03T06:00:00Z}]
      weather:
        - {origin: JFK, hour: 1, time_hour: 2013-11-03T05:00:00Z, wind_speed: 5}
        - {origin: JFK, hour: 1, time_hour: 2013-11-03T06:00:00Z, wind_speed: 9}
    then: [{flight: 1, wind_speed: 9}]
  - name: drops an impossible wind speed and keeps the flight
    given:
      flights: [{flight: 1, origin: EWR, time_hour: 2013-02-12T08:00:00Z, dep_delay: 20, arr_delay: 16}]
      weather: [{origin: EWR, time_hour: 2013-02-12T08:00:00Z, wind_speed: 1048.36}]
    then: [{flight: 1, cancelled: false, late: true, wind_speed: null}]
