"""What should run where, in which order, and why a task waits."""
