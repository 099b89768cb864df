"""Memory: who owns it, how it is reused, and how much of it there is."""
