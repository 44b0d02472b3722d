object: Airport
key: code
properties:
  code: {type: text}
  name: {type: text, required: true}
  altitude: {type: integer}
  timezone: {type: text}
---
mapping: airport_list
object: Airport
reads: airports
key: [faa]
properties: {code: faa, name: name, altitude: alt, timezone: tzone}
