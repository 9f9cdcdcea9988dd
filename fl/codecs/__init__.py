"""Codecs, such as compression and privacy noise: clients encode their updates, and the server decodes the mean."""
