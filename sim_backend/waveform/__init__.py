"""The time-domain simulator: imperfect radios around a channel."""
