"""The process that carries the traffic of exposed ports. It needs no agent.

- A request takes up to two hops. The first, on the host that was called, picks a host. The second,
  on that host, picks a copy. Only the second knows first-hand which copies are ready.
- Nothing of a request leaves the first hop until a copy has accepted a connection for it, and
  nothing is sent again after that.
- It uses only the standard library, and imports it all before it gives up root.
"""
