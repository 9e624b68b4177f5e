"""A program as a static site: its plans, its weights, a player and a page."""
