# Sifaou and Li, Fig. 3: accuracy on MNIST with one class a client, by power, CSI and number of clients.
# Their text names only 10 dBm. The other powers and the numbers of clients are assumed.
description: The paper's MRC on MNIST with one class a client, beside error-free links. 100 APs of 4 antennas on 2 by 2 km.
base: paper-cell-free
set: {data.partition: one-class}
vary:
  network.clients: [10, 20, 50]
  link:
    error-free: {uplink.scheme: ideal}
    10 dBm, perfect CSI: {uplink.power_dbm: 10, uplink.csi: perfect}
    10 dBm: {uplink.power_dbm: 10}
    -10 dBm: {uplink.power_dbm: -10}
    -30 dBm: {uplink.power_dbm: -30}
seeds: 3
reference: {link: error-free}
figures:
  - {x: round, y: test_accuracy, panels: network.clients}
  - {x: round, y: uplink_nmse_db, panels: network.clients}
quick:
  note: >-
    Quick form: the small CNN on 5,000 digits, for 20 rounds. The model is 33 times smaller, so the powers
    are 15 dB lower, which keeps the power per subcarrier.
  set:
    data.name: mnist-5k
    model.name: cnn-small
    training: {rounds: 20, local_steps: 2, batch_size: 20, learning_rate: 0.05}
  vary:
    network.clients: [20]
    link:
      error-free: {uplink.scheme: ideal}
      -5 dBm, perfect CSI: {uplink.power_dbm: -5, uplink.csi: perfect}
      -5 dBm: {uplink.power_dbm: -5}
      -25 dBm: {uplink.power_dbm: -25}
      -45 dBm: {uplink.power_dbm: -45}
  seeds: 3
