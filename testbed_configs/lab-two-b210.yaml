# Two B210s on one host, with no clock cable: two clients on one, and a two-antenna AP on the other.
# Each has an antenna on both TX/RX ports. The clients follow the AP's beacons.
# Copy it with `otafl presets lab-two-b210 > lab.yaml`, type the devices and the band, and run `otafl run lab.yaml`.
# No physical USRP has been tried yet. To rehearse it: otafl run lab.yaml --set usrp.virtual=true
extends: virtual-lab  # the task and the waveform; its channel counts only in simulation
clock: free  # or shared, with 10 MHz and PPS from one distributor at both
network: {clients: 2, aps: 1, antennas: 2}  # for more clients on the two transmitters, add client_radios: 2
ofdm: {carrier_hz: 915e6}  # with half of the 1 MS/s on each side, it must lie in the band below
usrp:
  virtual: false
  nodes:
    ap:
      device: ""  # TYPE IT as `uhd_find_devices` shows it: serial=0000000,master_clock_rate=16e6
      limits:
        bands_hz: []  # TYPE WHERE YOU MAY TRANSMIT, as [[902e6, 928e6]]
        max_tx_gain_db: 60
      environment: .venv-node  # the Python with UHD
    clients:
      device: ""  # TYPE the other one
      limits:
        bands_hz: []  # TYPE the same band
        max_tx_gain_db: 60
      environment: .venv-node
faults: {on_missing: retry, retries: 3}
radios:  # `otafl check` proposes better gains
  ap0: {address: "local://ap", channels: [0, 1], tx_gain_db: 50, rx_gain_db: 30}
  ue0: {address: "local://clients", channels: [0], tx_gain_db: 50, rx_gain_db: 30}
  ue1: {address: "local://clients", channels: [1], tx_gain_db: 50, rx_gain_db: 30}
