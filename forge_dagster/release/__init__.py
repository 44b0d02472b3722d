"""The way of a change into production and back: its effect on the data, approval, release and rollback."""
