description: The sales region of each country.
key: [country]
