"""Virtual USRPs, which stand underneath the real drivers and share one simulated air."""
