"""Over-the-air schemes and the OFDM modem. Knows no backend."""
