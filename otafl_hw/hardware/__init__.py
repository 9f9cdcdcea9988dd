"""Radio nodes, their controller, and the protocol between them."""
