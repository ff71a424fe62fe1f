"""Finds out who is behind a connection, and whether they may come in."""
