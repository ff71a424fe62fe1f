"""Turns that start by the clock. See docs/agents/schedules.md."""
