"""Optional features, built on the same seam as the plugins of users."""
