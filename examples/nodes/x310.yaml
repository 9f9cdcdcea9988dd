# The node of one X310. Run it on the radio's host: otafl node x310.yaml
# Its FPGA image must match the host's UHD: run `uhd_images_downloader`, then `uhd_image_loader`.
listen: tcp://0.0.0.0:5600  # beside the controller, tcp://127.0.0.1:5600 needs no keys
key: keys/ue0.key_secret
allow: [keys/controller.key]
# The address of its 10 GbE port. The master clock is 200e6 or 184.32e6.
# For a UBX under 1 GHz at 200e6, the node adds dboard_clock_rate=20e6. Write it here to save opening the radio twice.
device: addr=192.168.40.2,master_clock_rate=200e6
tx_antenna: TX/RX
# One antenna serves both ways. But on a UBX v1 or an early v2, listening on TX/RX causes long transients
# when sending: there, set RX2 and give that port an antenna too.
rx_antenna: TX/RX
limits:
  bands_hz: []  # where you may transmit, as [[902e6, 928e6]]; until then it only listens
  max_tx_gain_db: 10  # of 31.5
  max_burst_s: 0.1
  max_duty_cycle: 0.5
  lease_s: 5
