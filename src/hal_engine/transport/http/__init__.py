"""The HTTP routes, and the request and response types that every route uses."""
