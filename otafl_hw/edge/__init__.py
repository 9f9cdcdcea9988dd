"""Clients that keep their data and train on their own hosts. See docs/edge.md."""
