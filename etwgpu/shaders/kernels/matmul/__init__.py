"""Matrix products: tiles for many rows, and a GEMV for few."""
