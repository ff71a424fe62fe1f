"""Rules on which tool calls may run. See docs/tools/guardrails.md."""
