"""Reads images and audio as people save them. Each needs a library of the extra `media`."""
