# B210s with a GPSDO each and no clock cables. Every GPS antenna needs a view of the sky.
# Plug in each radio's DC supply: USB alone cannot power a GPSDO.
# Copy it with `otafl presets lab-gpsdo > lab.yaml`, and follow docs/lab.md. No physical USRP has been tried yet.
# To rehearse it on virtual radios: otafl run lab.yaml --set usrp.virtual=true
extends: virtual-lab  # the task and the waveform; its channel counts only in simulation
clock: gpsdo
network: {clients: 4, aps: 2, antennas: 2}
ofdm:
  carrier_hz: 915e6  # must lie in every node's limits.bands_hz
  subcarrier_spacing_hz: 15625  # 1 MS/s, which must divide the master clock
usrp:
  virtual: false
  virtual_model: b210
  driver: uhd  # or gnuradio, here or for one radio
  lead_time_s: 0.05  # `otafl check` measures the shortest safe one
  key: keys/controller.key_secret  # `otafl deploy` makes all keys
hosts: {turnaround_s: 0.005, planning_s: 0.05}  # assumed; `otafl check` measures yours
faults: {on_missing: retry, retries: 3, min_clients: 2}
# Each radio's node, its public key, and gains to start from. `otafl check` proposes better ones.
# Once you have measured them, add full_scale_dbm and rx_full_scale_dbm for levels in true dBm.
radios:
  ap0: {address: "tcp://192.0.2.10:5600", key: keys/ap0.key, tx_gain_db: 50, rx_gain_db: 30}
  ap1: {address: "tcp://192.0.2.11:5600", key: keys/ap1.key, tx_gain_db: 50, rx_gain_db: 30}
  ue0: {address: "tcp://192.0.2.12:5600", key: keys/ue0.key, tx_gain_db: 50, rx_gain_db: 30}
  ue1: {address: "tcp://192.0.2.13:5600", key: keys/ue1.key, tx_gain_db: 50, rx_gain_db: 30}
  ue2: {address: "tcp://192.0.2.14:5600", key: keys/ue2.key, tx_gain_db: 50, rx_gain_db: 30}
  ue3: {address: "tcp://192.0.2.15:5600", key: keys/ue3.key, tx_gain_db: 50, rx_gain_db: 30}
