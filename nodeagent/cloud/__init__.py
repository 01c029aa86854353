"""A cloud account's instances: launching them, finding them again, and making hosts of them."""
