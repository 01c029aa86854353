"""A Ray cluster.yaml, turned into ordinary services."""
