"""The `plan` tool."""
