description: Paid orders, each once, with their business day.
key: [order_no]
columns: {amount: "decimal(12,2)"}
expect:
  - not_null: [customer_no, ordered_at]
  - range: {column: quantity, min: 1, max: 1000}
  - references: {column: sku, to: erp_products.sku}
  - references: {column: customer_no, to: customers.customer_no}
    severity: warn
tests:
  - name: gives no rows for an empty input
    given: {shop_orders: []}
    then: []
  - name: keeps paid orders from the minimum amount
    given:
      shop_orders:
        - {id: 1, order_no: A-1, status: paid, amount: 5.00}
        - {id: 2, order_no: A-2, status: paid, amount: 4.99}
        - {id: 3, order_no: A-3, status: cancelled, amount: 20.00}
        - {id: 4, order_no: A-4, status: paid}
    parameters: {min_amount: 5}
    then: [{order_no: A-1}]
  - name: takes the later of two orders with one number
    given:
      shop_orders:
        - {id: 1, order_no: A-1, status: paid, amount: 10.00}
        - {id: 2, order_no: A-1, status: paid, amount: 12.00}
    then: [{order_no: A-1, amount: 12.00}]
  - name: follows the change to summer time
    given:
      shop_orders:
        - {id: 1, order_no: A-1, status: paid, amount: 10.00, ordered_at: 2025-03-29T22:30:00Z}
        - {id: 2, order_no: A-2, status: paid, amount: 10.00, ordered_at: 2025-03-30T22:30:00Z}
    then:
      - {order_no: A-1, ordered_on: 2025-03-29}
      - {order_no: A-2, ordered_on: 2025-03-31}
