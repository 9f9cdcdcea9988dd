# The field's baselines beside our schemes. docs/comparison.md has the result, and how to add your own.
description: >-
  Each method has the same network, the same limit on a client's power, and the same number of uplink symbols,
  pilots included. The downlink is ideal and free. Each gets the best of five step sizes.
base: demo
set:
  training: {rounds: 1000, until: {uplink_symbols: 4e5}}
vary:
  data.partition: [iid, shards]
  method:
    mrc (default): {}
    mmse: {uplink.scheme: mmse}
    aligned: {uplink.scheme: aligned}
    paper-mrc: {uplink.scheme: paper-mrc}
    truncated-inversion: {uplink.scheme: truncated-inversion}
    power-control: {uplink.scheme: power-control}
    digital: {uplink.scheme: digital, uplink.options.bits: 2}
    best-channel: {uplink.scheme: aligned, training.scheduler: best-channel, training.participants: 5}
    error-target: {uplink.scheme: aligned, training.scheduler: error-target}
    sparse-projection: {uplink.codecs: [{name: sparse-projection}]}
    low-rank: {uplink.codecs: [{name: low-rank}]}
    # The clients' learning rate hardly changes what these send, so their own steps are searched.
    sign:
      uplink.scheme: truncated-inversion
      uplink.codecs: [{name: sign, options: {step: 0.005}}]
      search: uplink.codecs.0.options.step
    fsk-vote: {uplink.scheme: fsk-vote, uplink.options.step: 0.005, search: uplink.options.step}
    private:
      uplink.codecs: [{name: private, options: {clip: 0.1}}]
      search: uplink.codecs.0.options.clip
search: {key: training.learning_rate, factors: [0.1, 0.3, 1, 3, 10], seeds: [1000, 1001]}
seeds: 10
reference: {method: mrc (default)}
accuracy_at: {uplink_symbols: [1e5]}
cost_to_reach: {uplink_symbols: [0.8]}
figures:
  - {x: total_uplink_symbols, y: test_accuracy, panels: data.partition}
  - {x: total_uplink_energy_mj, y: test_accuracy, panels: data.partition}
quick:
  note: "Quick form: a linear model, 10 clients, 4 APs, and a fifth of the symbols."
  set:
    model.name: linear
    network: {clients: 10, aps: 4, side_m: 200}
    training: {local_steps: 2, until: {uplink_symbols: 8e4}}
  search: {key: training.learning_rate, factors: [0.1, 0.3, 1, 3, 10], seeds: [1000]}
  seeds: 5
  accuracy_at: {uplink_symbols: [4e4]}
  cost_to_reach: {uplink_symbols: [0.75]}
