"""The tools of MCP servers. See docs/tools/mcp.md."""
