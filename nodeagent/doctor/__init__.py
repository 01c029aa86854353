"""What `doctor` measures on each host, and what it makes of that."""
