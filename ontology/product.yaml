object: Product
description: Something that Acme sells.
key: sku
properties:
  sku: {type: text}
  name: {type: text, required: true}
  price: {type: number, scale: 2, required: true}
  available: {type: boolean}
---
mapping: erp
object: Product
reads: erp_products
key: [sku]
properties:
  sku: sku
  name: name
  price: price
  available: {sql: "status = 'aktiv'"}
