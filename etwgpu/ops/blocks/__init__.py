"""Building blocks that lowerings share. They register no op."""
