"""Everything that is kept in the session store: sessions' logs, files, budgets and plugins' logs."""
