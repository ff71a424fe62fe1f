"""Runs a session's turns: the loop, and the model calls, tool calls and children that are its steps."""
