object: Airport
key: code
properties:
  code: {type: text}
  name: {type: text, required: true}
  location: {type: geometry}
  altitude: {type: number, unit: m, scale: 1}
  timezone: {type: text}
---
mapping: airport_list
object: Airport
reads: airports
key: [faa]
properties:
  code: faa
  name: name
  location: {lon: lon, lat: lat}
  altitude: {column: alt, unit: ft}
  timezone: tzone
