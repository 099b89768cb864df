"""Running a session's instructions, in order."""
