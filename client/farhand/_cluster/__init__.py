"""Sessions, and finding or launching the cluster that one talks to."""
