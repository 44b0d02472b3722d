description: How many of each product have been paid for.
key: [sku]
tests:
  - name: adds up the orders of each product
    given:
      erp_products: [{sku: "00100"}, {sku: "00101"}]
      orders: [{sku: "00100", quantity: 2}, {sku: "00100", quantity: 3}]
    then: [{sku: "00100", sold: 5}]
