"""Self-contained pages, figures and tables."""
