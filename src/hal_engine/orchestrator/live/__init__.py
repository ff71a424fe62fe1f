"""Shows a session to its clients as it changes, in this process and in others."""
