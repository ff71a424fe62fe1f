"""Connections to SQLite, PostgreSQL and Redis, for the stores, the broker, the cache and the index."""
