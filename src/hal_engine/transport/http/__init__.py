"""The HTTP routes, and what every route is built from."""
