"""Continuous batching. `scheduler` and `caches` are the policy, and know no GPU."""
