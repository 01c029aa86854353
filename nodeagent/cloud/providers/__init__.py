"""The adapter over Ray's node providers. It runs in the child, whose Python has Ray and an SDK.

That Python lacks our dependencies, so of the rest of nodeagent only `cloud.records` is imported.
"""
