"""Gather what can explain a difference between two machines."""
