"""Codecs change what is sent: a client's half beside the server's half."""
