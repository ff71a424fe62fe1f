"""The `bill` workload: what a vendor charges for one long chat."""
