"""Federated learning rounds. Knows no radio."""
