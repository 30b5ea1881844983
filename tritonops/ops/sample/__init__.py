"""Sampling at given coordinates."""
