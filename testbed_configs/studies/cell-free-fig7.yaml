# Sifaou and Li, Fig. 7: two ways to assign APs and pilots, at equal alpha. Their text gives no alpha.
# `scalable` is their first scheme. `interference` is ours, in place of their second.
description: 50 clients on 100 APs, with 10 pilots. iid MNIST. The second association scheme is ours.
base: paper-cell-free
set: {network.clients: 50}
vary:
  uplink.alpha: [30, 1]
  network.association: [scalable, interference]
seeds: 3
reference: {network.association: scalable}
figures:
  - {x: round, y: test_accuracy, panels: uplink.alpha}
  - {x: round, y: uplink_nmse_db, panels: uplink.alpha}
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
