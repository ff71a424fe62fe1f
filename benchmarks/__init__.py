"""Measures HAL Engine beside a bare relay and its peers. See docs/performance.md."""
