"""The built-in tools. See docs/tools/toolkit.md."""
