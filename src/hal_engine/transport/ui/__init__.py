"""The chat page, and the browser client that it is built on."""
