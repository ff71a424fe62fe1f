"""Other chat protocols. Each translates the same turns, and streams through `http/event_stream.py`."""
