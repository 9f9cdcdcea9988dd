"""The controller's stand-ins for the clients on other hosts."""
