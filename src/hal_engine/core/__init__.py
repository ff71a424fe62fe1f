"""Types and decisions. Nothing in here does I/O."""
