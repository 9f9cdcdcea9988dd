"""The controller's side of edge clients: their set-up, their orders, and the checks on their replies."""
