description: Hourly readings at the three airports. The local hour repeats when summer time ends; time_hour does not.
key: [origin, time_hour]
expect:
  - unique: [origin, year, month, day, hour]
    name: unique_local_hour
    severity: warn
  - range: {column: wind_speed, min: 0, max: $max_wind_speed}
    severity: warn
