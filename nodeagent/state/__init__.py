"""What the ledger holds, and the commands that change it."""
