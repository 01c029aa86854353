"""YAML, JSON and TOML files, read into plain values that remember their lines.

In YAML and JSON files every scalar but null stays the text that was typed. Only the reader of a key
knows whether `22:22`, `no`, `010` or `1.10` is text, and YAML 1.1 guesses wrong for all four.
"""
