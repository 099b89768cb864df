"""What clients and daemons share: names, dtypes, errors, ops and transport."""
