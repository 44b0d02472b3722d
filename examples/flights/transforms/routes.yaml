description: Where each carrier flies to, and since when.
tests:
  - name: starts a route with its first flight
    given:
      flights:
        - {carrier: AA, dest: ORD, time_hour: 2013-05-02T10:00:00Z}
        - {carrier: AA, dest: ORD, time_hour: 2013-05-01T10:00:00Z}
    then: [{carrier: AA, dest: ORD, flights: 2, first_flight: 2013-05-01T10:00:00Z}]
