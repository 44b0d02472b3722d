description: Which carriers flew each plane.
tests:
  - name: lists each pair once, and no flight without a plane
    given:
      flights: [{tailnum: N1, carrier: AA}, {tailnum: N1, carrier: AA}, {tailnum: N1, carrier: UA}, {carrier: UA}]
    then: [{tailnum: N1, carrier: AA}, {tailnum: N1, carrier: UA}]
