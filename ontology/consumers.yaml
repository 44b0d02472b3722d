query: parcel_weights
description: For the packing station, which still counts in grams.
sql: SELECT sku, grams FROM objects."Product@1" WHERE status = 'listed' ORDER BY sku
---
action: correct_city
description: A customer has told us where they live.
object: Customer@1
parameters: {city: text}
when: city IS DISTINCT FROM $city
otherwise: This is already the customer's city.
set: {city: $city}
---
action: delist
description: Stop selling a product before the ERP says so.
object: Product@2
when: status = 'listed'
otherwise: The product is no longer sold.
set: {status: "'delisted'"}
---
role: analyst
description: Sees no names or e-mail addresses.
objects: [Customer@1, Order@1, Product@2]
---
role: support
objects: [Customer@1, Employee@1, Order@1, Product@2]
markings: [personal]
decides: [matches, conflicts]
actions: [correct_city]
