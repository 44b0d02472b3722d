description: How often each listed plane flew.
key: [tailnum]
tests:
  - name: keeps a plane that never flew
    given:
      planes: [{tailnum: N1}, {tailnum: N2}]
      departures:
        - {tailnum: N1, flight_date: 2013-05-01, cancelled: false}
        - {tailnum: N2, flight_date: 2013-05-02, cancelled: true}
    then: [{tailnum: N1, flights: 1, last_flight: 2013-05-01}, {tailnum: N2, flights: 0}]
