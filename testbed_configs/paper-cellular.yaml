# Sifaou and Li's cellular comparison: all 100 antennas at one central station.
extends: paper-cell-free
network:
  clients: 25    # [paper]
  aps: 1         # [paper]
  antennas: 100  # [paper]
  side_m: 500    # [paper]
  pilots: 25     # [assumed] one a client; with fewer, one station cannot tell the sharers apart
