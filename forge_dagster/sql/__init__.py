"""Users' SQL: what it reads, whether it is repeatable, and its fingerprint."""
