"""Radio nodes, their controller and the virtual lab."""
