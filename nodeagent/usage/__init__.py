"""Who has held how many GPUs for how long, and how much of that was idle or lost."""
