"""The tools that drive a browser on the server."""
