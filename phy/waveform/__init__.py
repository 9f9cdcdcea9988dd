"""The frame and the OFDM modem, written once for every sample-level backend."""
