"""The SQL of object types and links: from rows to records, and from records to objects at any time."""
