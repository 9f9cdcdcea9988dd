# cd benchmarks && otafl sweep low-rank.yaml
description: The symbols that a 784-128-10 network takes to reach 90% on the full MNIST, over demo's link.
base: demo
set:
  data.name: mnist
  model.name: dense_model:network
  training: {rounds: 60, until: {test_accuracy: 0.9}}
vary:
  method:
    whole: {}
    whole, momentum:
      training: {server_optimizer: sgd, server_optimizer_options: {lr: 1, momentum: 0.4}}
      search: [training.learning_rate, training.server_optimizer_options.momentum]
    two sums:
      uplink.codecs: [{name: low-rank, options: {rank: 4, alternate: false}}]
      search: [training.learning_rate, uplink.codecs.0.options.rank]
    low-rank:
      uplink.codecs: [{name: low-rank, options: {rank: 4}}]
      search: [training.learning_rate, uplink.codecs.0.options.rank]
    low-rank, one pilot:
      network.pilots: 1
      uplink.codecs: [{name: low-rank, options: {rank: 2}}]
      search: [training.learning_rate, uplink.codecs.0.options.rank]
    low-rank, one pilot, momentum:
      network.pilots: 1
      uplink.codecs: [{name: low-rank, options: {rank: 2}}]
      training: {server_optimizer: sgd, server_optimizer_options: {lr: 1, momentum: 0.2}}
      search: [training.learning_rate, training.server_optimizer_options.momentum]
    digital, top-k:
      uplink: {scheme: digital, codecs: [{name: top-k, options: {keep: 0.002, signs: true}}]}
      search: [training.learning_rate, uplink.codecs.0.options.keep]
search: {factors: [0.5, 1, 2], seeds: [1000], cost: uplink_symbols}
seeds: 5
cost_to_reach: {uplink_symbols: 0.9, channel_uses: 0.9, rounds: 0.9}
figures: [{x: total_uplink_symbols, y: test_accuracy}]
