description: Paid orders, with a customer only if the CRM knows them.
key: [order_no]
tests:
  - name: keeps the order of an unknown customer
    given:
      orders: [{order_no: A-1, customer_no: C1}, {order_no: A-2, customer_no: C9}]
      customers: [{customer_no: C1}]
    then: [{order_no: A-1, customer_no: C1}, {order_no: A-2, customer_no: null}]
