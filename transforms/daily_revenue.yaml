description: Orders and revenue for each business day and region.
key: [ordered_on, region]
partition_by: {column: ordered_on, every: month, start: 2025-02-01}
expect:
  - holds: revenue >= orders * $min_amount
tests:
  - name: sums by day and region, and loses no order of an unknown customer
    given:
      orders:
        - {customer_no: C1, ordered_on: 2025-03-01, amount: 10.10}
        - {customer_no: C1, ordered_on: 2025-03-01, amount: 20.20}
        - {customer_no: C9, ordered_on: 2025-03-01, amount: 5.00}
      customers: [{customer_no: C1, region: DACH}]
    then:
      - {ordered_on: 2025-03-01, region: DACH, orders: 2, revenue: 30.30}
      - {ordered_on: 2025-03-01, region: Unknown, orders: 1, revenue: 5.00}
