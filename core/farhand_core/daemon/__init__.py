"""What every daemon has: a lifetime, a log, metrics and a web page."""
