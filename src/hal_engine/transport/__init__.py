"""HTTP and WebSocket. The only package that imports FastAPI."""
