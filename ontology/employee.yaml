object: Employee
description: Someone who works for Acme.
key: number
properties:
  number: {type: text}
  name: {type: text, required: true, markings: [personal]}
---
mapping: erp
object: Employee
reads: erp_staff
key: [initials]
properties: {number: no, name: name}
---
link: manages
description: Who looks after a customer.
between: [Employee, Customer]
cardinality: one_to_many
via: Customer.manager
