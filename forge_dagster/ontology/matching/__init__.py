"""Which records are one object: by fixed keys, by Fellegi-Sunter scores, and by what people decide."""
