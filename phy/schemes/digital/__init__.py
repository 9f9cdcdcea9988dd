"""The digital uplink that the analog ones are compared with: its quantiser, its rates, and the scheme."""
