"""Parameters in buckets: their state, their masters, and what the program writes to them."""
