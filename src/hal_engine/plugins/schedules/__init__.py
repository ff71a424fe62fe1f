"""Turns that start by the clock. See docs/tools/schedules.md."""
