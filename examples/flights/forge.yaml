name: flights

sources:
  airlines:
    path: data/airlines.csv
    mode: snapshot
    key: [carrier]
  airports:
    path: data/airports.csv
    mode: snapshot
    key: [faa]
    columns: {lat: double, lon: double, alt: integer}
    read: {nulls: [NA]}
  planes:
    path: data/planes.csv
    mode: snapshot
    key: [tailnum]
    columns: {year: integer, engines: integer, seats: integer}
    read: {nulls: [NA]}
  flights:
    path: data/flights/*.csv
    columns:
      year: integer
      month: integer
      day: integer
      flight: integer
      dep_delay: integer
      arr_delay: integer
      distance: integer
      time_hour: timestamptz
    read: {nulls: [NA]}
  weather:
    path: data/weather/*.csv
    columns:
      year: integer
      month: integer
      day: integer
      hour: integer
      temp: double
      wind_speed: double
      precip: double
      time_hour: timestamptz
    read: {nulls: [NA], decimal: "."}
