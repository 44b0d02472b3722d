description: The latest version of each order in the web shop.
expect:
  - one_of: {column: status, values: [open, paid, cancelled]}
