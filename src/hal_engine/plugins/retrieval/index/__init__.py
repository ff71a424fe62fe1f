"""Where passages are kept and searched: SQLite or PostgreSQL."""
