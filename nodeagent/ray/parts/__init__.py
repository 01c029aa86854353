"""The programs that a Ray cluster's services run. Each is a process apart from the agent."""
