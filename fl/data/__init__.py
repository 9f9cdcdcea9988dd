"""Data sets, and how they are dealt to the clients."""
