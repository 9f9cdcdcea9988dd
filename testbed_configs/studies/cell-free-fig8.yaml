# Sifaou and Li, Fig. 8: accuracy on iid CIFAR-10, by power. Their text names no power or alpha.
description: The paper's MRC on CIFAR-10, beside error-free links. 20 clients on 100 APs.
base: paper-cell-free
set:
  data.name: cifar10  # downloaded unless data.dir is set
  model.name: cnn-cifar
  training: {local_steps: 5, batch_size: 500, learning_rate: 0.005}
vary:
  link:
    error-free: {uplink.scheme: ideal}
    10 dBm: {uplink.power_dbm: 10}
    -10 dBm: {uplink.power_dbm: -10}
    -30 dBm: {uplink.power_dbm: -30}
seeds: 3
reference: {link: error-free}
figures:
  - {x: round, y: test_accuracy}
  - {x: round, y: uplink_nmse_db}
quick:
  note: >-
    Quick form: the small CNN on 2,500 images, for 15 rounds. That is too little data and training to test
    the paper's claim; it shows only that the study runs.
  set:
    data: {train_samples: 2500, test_samples: 500}
    model.name: cnn-small
    training: {rounds: 15, batch_size: 20, learning_rate: 0.02}
  seeds: 3
