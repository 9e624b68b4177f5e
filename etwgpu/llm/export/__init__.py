"""From a checkpoint to a folder that runs without torch. Only this package needs torch and transformers.

The architecture is recorded without its weights, which then pass into the file a few rows at a time.
"""
