"""Runs turns: writes session logs, calls the model and tools, and feeds watchers."""
