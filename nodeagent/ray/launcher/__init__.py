"""Reaching a cluster.yaml's hosts from a machine that has no agent."""
