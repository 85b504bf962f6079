"""The `plain-zero` command. Training imports none of it."""
