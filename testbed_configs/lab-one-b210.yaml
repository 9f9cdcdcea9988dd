# A whole experiment on one B210, with no clock cable, no keys and no second host.
# Two clients send on the two TX/RX ports, and a two-antenna AP listens on the two RX2 ports: by four antennas, or by
# cables with at least 30 dB of attenuation in each path. docs/lab.md shows the wiring.
# Copy it with `otafl presets lab-one-b210 > lab.yaml`, type the device and the band, and run `otafl run lab.yaml`.
# No physical USRP has been tried yet. To rehearse it: otafl run lab.yaml --set usrp.virtual=true
extends: virtual-lab  # the task and the waveform; its channel counts only in simulation
clock: shared  # all roles have the one oscillator
network: {clients: 2, aps: 1, antennas: 2}  # for more clients on the two transmitters, add client_radios: 2
downlink: {scheme: ideal}  # the AP has no transmitter, so the model goes by cable
ofdm: {carrier_hz: 915e6}  # with half of the 1 MS/s on each side, it must lie in the band below
usrp:
  virtual: false
  nodes:
    b210:
      device: ""  # TYPE IT as `uhd_find_devices` shows it: serial=0000000,master_clock_rate=16e6
      limits:
        bands_hz: []  # TYPE WHERE YOU MAY TRANSMIT, as [[902e6, 928e6]]
        max_tx_gain_db: 60
      environment: .venv-node  # the Python with UHD
faults: {on_missing: retry, retries: 3}
radios:  # `otafl check` proposes better gains
  ap0: {address: "local://b210", channels: [0, 1], rx_gain_db: 30}
  ue0: {address: "local://b210", channels: [0], tx_gain_db: 50}
  ue1: {address: "local://b210", channels: [1], tx_gain_db: 50}
