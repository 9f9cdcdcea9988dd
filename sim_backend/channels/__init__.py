"""Impulse responses, shared by the frequency-domain and the time-domain simulator."""
