"""What a source's deliveries add up to: raw rows, current rows and history."""
