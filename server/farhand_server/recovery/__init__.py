"""A worker's part in recovery: copies of a session's values, and sessions that start from one."""
