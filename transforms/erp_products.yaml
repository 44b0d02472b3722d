description: The ERP's product list.
expect:
  - range: {column: price, min: 0}
