"""Values on their way between workers: what the ops "send" and "receive" stand on."""
