# Sifaou and Li, Fig. 5: cell-free against cellular at equal alpha, over training time.
# Their text gives no alpha. With the first of ours, P starts near 10 dBm.
# These are the runs of cell-free-fig4: with a copy of that study's folder as --out, none is run again.
# Training time is airtime plus a round's computing. We assume 0.1 s for that, on both networks.
description: 25 clients on 500 by 500 m, served by 25 APs of 4 antennas or by one station of 100. iid MNIST.
vary:
  uplink.alpha: [30, 1]
  system:
    error-free: {base: paper-cellular, uplink.scheme: ideal}
    cell-free: {base: paper-cell-free, network: {clients: 25, aps: 25, side_m: 500}}
    cellular: {base: paper-cellular}
seeds: 3
reference: {system: cellular}
figures:
  - {x: total_airtime_s, compute_s: 0.1, y: test_accuracy, panels: uplink.alpha}
  - {x: total_airtime_s, y: test_accuracy, panels: uplink.alpha}
quick:
  note: >-
    Quick form: the small CNN on 5,000 digits, for 12 rounds. The small CNN's updates are larger entry by
    entry, so alpha is smaller.
  set:
    data.name: mnist-5k
    model.name: cnn-small
    training: {rounds: 12, local_steps: 2, batch_size: 20, learning_rate: 0.05}
  vary:
    uplink.alpha: [2, 0.06]
  seeds: 3
