"""Installing nodeagent on another host over SSH, and reaching its agent."""
