"""Devices, handles and scopes, and the one door through which an op reaches a device."""
