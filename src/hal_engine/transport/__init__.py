"""The server: HTTP routes, the WebSocket and the chat page. Only this package and plugins import FastAPI."""
