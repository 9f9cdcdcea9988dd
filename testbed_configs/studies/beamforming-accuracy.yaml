# Zhang, Dong, Liang, Afana and Ahmed: test accuracy against rounds, for their four methods and for ours.
# The slides give no geometry. Both of these are assumed, and the designs differ only on the harder one.
description: >-
  Joint, separate and random beams as on the slides, which send whole models, beside error-free links and
  the unbiased design, which sends differences. 20 clients, iid MNIST.
base: paper-beamforming
vary:
  cell:
    64 antennas, 1 to 1.5 km: {network.antennas: 64, network.ring_m: [1000, 1500]}
    16 antennas, 2 to 3 km: {network.antennas: 16, network.ring_m: [2000, 3000]}
  design:
    error-free: {uplink.scheme: ideal, downlink.scheme: ideal}
    joint: {beams.design: joint}
    separate: {beams.design: separate}
    random: {beams.design: random}
    unbiased (ours): {beams.design: unbiased, uplink.payload: differences}
seeds: 10
reference: {design: joint}
figures:
  - {x: round, y: test_accuracy, panels: cell}
  - {x: round, y: effective_clients, panels: cell}
quick:
  note: "Quick form: 5,000 digits, 12 rounds, batches of 20, and ten times the learning rate."
  set:
    data.name: mnist-5k
    training: {rounds: 12, batch_size: 20, learning_rate: 0.02}
  seeds: 3
