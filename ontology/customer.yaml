object: Customer
description: A person who buys from Acme.
key: number
properties:
  number: {type: text}
  name: {type: text, required: true}
  email: {type: text}
  region: {type: text}
  since: {type: date}
---
mapping: crm
object: Customer
reads: customers
key: [customer_no]
properties:
  number: customer_no
  name: name
  email: email
  region: region
  since: since
