"""Finds out which user is behind a connection, and whether to let them in."""
