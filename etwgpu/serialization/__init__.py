"""The graph a delegate stores, and the readers and writers of every file format."""
