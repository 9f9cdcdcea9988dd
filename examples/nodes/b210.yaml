# The node of one B210. Run it on the radio's host: otafl node b210.yaml
# Run `uhd_images_downloader` there first. With a GPSDO fitted, a B210 needs its DC supply, and cannot use REF IN.
listen: tcp://0.0.0.0:5600  # beside the controller, tcp://127.0.0.1:5600 needs no keys
key: keys/ue0.key_secret
allow: [keys/controller.key]
# `uhd_find_devices` shows the serial. With two channels, the master clock is at most 30.72e6.
device: serial=0000000,master_clock_rate=16e6
tx_antenna: TX/RX
# It listens on TX/RX too, so one antenna serves both ways. With both a client and an AP on it, it listens on RX2.
limits:
  bands_hz: []  # where you may transmit, as [[902e6, 928e6]]; until then it only listens
  max_tx_gain_db: 60  # of 89.75; `otafl check` says if this leaves too little SNR
  max_burst_s: 0.1
  max_duty_cycle: 0.5
  lease_s: 5
