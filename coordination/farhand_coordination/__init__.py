"""The coordination service and its agent."""
