action: add_customer
description: Someone has signed up who is not a customer yet.
object: Customer@1
creates: true
parameters:
  name: text
  email: {type: text, pattern: '[^@ ]+@[^@ ]+'}
  city: text
set: {name: $name, email: $email, city: $city, subscribed: true}
---
action: subscribe
description: A customer has signed up for the newsletter.
object: Customer@1
set: {subscribed: true}
---
role: website
description: The form on which people sign up for the newsletter.
objects: [Customer@1]
markings: [personal]
actions: [add_customer, subscribe]
