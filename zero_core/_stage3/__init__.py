"""Stage 3: weights are gathered while they are used, and released in between."""
