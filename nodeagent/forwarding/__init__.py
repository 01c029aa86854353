"""A port on every host that leads elsewhere, for Ray's forwarder and for exposed ports.

It uses only the standard library, since every host keeps the processes that import it.
"""
