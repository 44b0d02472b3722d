key: [customer_no]
columns: {customer_no: text, revenue: "decimal(14,2)", tier: text}
tests:
  - name: makes a key account at the threshold
    given:
      orders: [{customer_no: C1, amount: 60.00}, {customer_no: C1, amount: 40.00}, {customer_no: C2, amount: 99.99}]
    parameters: {key_account_revenue: 100.00}
    then:
      - {customer_no: C1, revenue: 100.00, tier: key account}
      - {customer_no: C2, revenue: 99.99, tier: regular}
  - name: gives no rows for an empty input
    then: []
