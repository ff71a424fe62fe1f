"""Rules on which tool calls may run. See docs/control/guardrails.md."""
