description: Each airline's punctuality in each month.
key: [month, airline]
expect:
  - holds: cancelled + late <= flights
tests:
  - name: counts a cancelled flight, but not towards the delay
    given:
      departures:
        - {flight_date: 2013-01-01, carrier: UA, cancelled: false, late: true, arr_delay: 30}
        - {flight_date: 2013-01-31, carrier: UA, cancelled: true}
      airlines: [{carrier: UA, name: United}]
    then: [{month: 2013-01-01, airline: United, flights: 2, cancelled: 1, late: 1, median_delay: 30}]
