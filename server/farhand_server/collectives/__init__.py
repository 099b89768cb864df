"""How the processes of a collective exchange their data. Imported at the first collective."""
