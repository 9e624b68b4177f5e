"""Speed and memory measurements. `python -m benchmarks` prints the main table."""
