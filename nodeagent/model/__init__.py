"""Jobs, hosts and owners as records. Nothing here does any I/O or decides anything."""
