"""Devices on other machines: the client's end of the worker protocol."""
