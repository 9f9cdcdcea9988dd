"""Simulated networks, channels and radios, on Sionna."""
