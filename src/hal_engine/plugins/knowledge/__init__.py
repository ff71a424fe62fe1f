"""Documents, rules and skills. See docs/knowledge/."""
