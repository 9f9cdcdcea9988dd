"""One round of federated learning over a link: the server's side, the clients' side, and the messages between them."""
