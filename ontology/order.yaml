object: Order
description: A paid order in the web shop.
key: number
properties:
  number: {type: text}
  customer: {type: reference, to: Customer}
  product: {type: reference, to: Product}
  quantity: {type: integer, min: 1}
  amount: {type: number, unit: EUR, scale: 2}
  ordered_at: {type: timestamp}
---
mapping: shop
object: Order
reads: customer_orders
key: [order_no]
valid_from: ordered_at
properties:
  number: order_no
  customer: customer_no
  product: sku
  quantity: quantity
  amount: amount
  ordered_at: ordered_at
