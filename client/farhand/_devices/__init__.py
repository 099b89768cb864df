"""Devices that are made of other devices."""
