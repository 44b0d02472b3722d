object: Customer
description: A person who buys from Acme.
key: number
properties:
  number: {type: text, pattern: 'C\d{4}'}
  name: {type: text, required: true, markings: [personal], resolve: {leading: [crm, shop]}}
  email: {type: text, pattern: '[^@ ]+@[^@ ]+', markings: [personal], resolve: latest}
  city: {type: text}
  since: {type: date}
  manager: {type: reference, to: Employee}
  reachable: {type: boolean, derived: email IS NOT NULL, unmark: [personal]}
  subscribed: {type: boolean}
identity:
  keys: [email]
  match:
    compare: {name: name, city: exact}
    link_above: 0.9
    never_below: 0.5
    distinct_within: [crm]
---
# The CRM exports only its present state. The history of its exports says since when each row held.
mapping: crm
object: Customer
reads: history.crm_customers
key: [customer_no]
valid_from: _from
valid_to: _to
properties:
  number: customer_no
  name: {sql: "nullif(concat_ws(' ', trim(first_name), trim(last_name)), '')"}
  email: {sql: lower(trim(email))}
  city: city
  since: since
---
mapping: shop
object: Customer
reads: shop_profiles
key: [customer_no]
valid_from: {column: changed_at, timezone: Europe/Berlin}
properties: {number: customer_no, name: name, email: email}
---
mapping: erp
object: Customer
reads: erp_accounts
key: [customer_no]
properties:
  number: customer_no
  manager: {column: manager, keyed_by: erp}
---
# Subscribers have no customer number, so identity has to find out who they are.
mapping: newsletter
object: Customer
reads: shop_newsletter
key: [id]
# The list has no dates. Without this one, its values would count from their arrival and beat every correction.
valid_from: {sql: "DATE '2020-01-01'"}
properties: {name: name, email: email, city: city, subscribed: {sql: "true"}}
