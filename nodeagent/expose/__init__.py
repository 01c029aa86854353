"""A service's port on every host, which leads to its ready copies."""
