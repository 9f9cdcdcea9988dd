# Sifaou and Li, Fig. 6: 10 of 25 clients a round, drawn at random or by the norm of their updates.
# Their text gives no alpha. 25 clients do not divide into 10 classes, so five classes have three clients.
description: Random and update-significance scheduling, on the two networks of Fig. 4 at equal alpha.
set: {uplink.alpha: 30, training.participants: 10}
vary:
  data.partition: [iid, one-class]
  system:
    cell-free: {base: paper-cell-free, network: {clients: 25, aps: 25, side_m: 500}}
    cellular: {base: paper-cellular}
  training.scheduler: [random, largest]
seeds: 3
reference: {training.scheduler: random}
figures:
  - {x: round, y: test_accuracy, panels: data.partition}
quick:
  note: >-
    Quick form: the small CNN on 5,000 digits, for 12 rounds. The small CNN's updates are larger entry by
    entry, so alpha is smaller.
  set:
    data.name: mnist-5k
    model.name: cnn-small
    training: {rounds: 12, local_steps: 2, batch_size: 20, learning_rate: 0.05}
    uplink.alpha: 2
  seeds: 3
