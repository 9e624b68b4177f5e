"""The second level: one graph, and the plans that it needs for its calls."""
