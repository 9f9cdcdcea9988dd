"""`otafl client`: what runs on a client's host."""
