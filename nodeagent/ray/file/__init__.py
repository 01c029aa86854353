"""Ray's cluster.yaml, read into a plan."""
