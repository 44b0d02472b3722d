object: Product
description: Something that Acme sells.
key: sku
properties:
  sku: {type: text}
  name: {type: text, required: true}
  price: {type: number, unit: EUR, scale: 2, min: 0}
  weight: {type: number, unit: kg, min: 0}
  status: {type: enum, values: {listed: Can be ordered, delisted: Is no longer sold}}
  sold: {type: integer, description: How many have been paid for.}
rules:
  listed_has_price: status <> 'listed' OR price IS NOT NULL
---
mapping: erp
object: Product
reads: erp_products
key: [sku]
properties:
  sku: sku
  name: name
  price: price
  weight: {column: grams, unit: g}
  status: {column: status, values: {aktiv: listed, ausgelistet: delisted}}
---
mapping: sales
object: Product
reads: product_sales
key: [sku]
properties: {sku: sku, sold: sold}
---
# Version 1 had whole grams. Product@1 stays readable for those who were written against it.
migration: Product
to: 2
forward: {weight: grams / 1000}
backward: {grams: round(weight * 1000)}
---
link: watches
description: A customer waits for a product's price to fall.
between: [Customer, Product]
cardinality: many_to_many
properties:
  below: {type: number, unit: EUR, scale: 2}
---
mapping: shop
link: watches
reads: shop_watchlist
key: [customer_no, sku]
valid_from: since
valid_to: until
properties: {from_key: customer_no, to_key: sku, below: below}
