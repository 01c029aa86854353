"""How many hosts should be on."""
