# The field's baselines beside our schemes. docs/comparison.md has the result, and how to add your own.
description: >-
  Each method has the same network, the same limit on a client's power, and the same number of uplink symbols,
  pilots included, for at most 50 rounds. A second budget, of channel uses, also counts the broadcasts and the
  side channel. Each method's step size and own settings are searched.
base: demo
set:
  network.clients: 10
  # Without clipping, the best learning rate on shards collapses under one seed in four, which a search can miss.
  training: {rounds: 50, learning_rate: 0.8, clip_norm: 2, until: {uplink_symbols: 1e5}}
vary:
  data.partition: [iid, shards]
  method:
    mrc (default): {}
    mmse: {uplink.scheme: mmse}
    aligned: {uplink.scheme: aligned}
    paper-mrc: {uplink.scheme: paper-mrc}
    power-control: {uplink.scheme: power-control}
    truncated-inversion:
      uplink: {scheme: truncated-inversion, options: {cutoff: 0.02}}
      search: [training.learning_rate, uplink.options.cutoff]
    best-channel:
      uplink.scheme: aligned
      training: {scheduler: best-channel, participants: 5}
      search: [training.learning_rate, training.participants]
    error-target:
      uplink.scheme: aligned
      training: {scheduler: error-target, scheduler_options: {target_db: -20}}
      search: [training.learning_rate, training.scheduler_options.target_db]
    sparse-projection:
      uplink.codecs: [{name: sparse-projection, options: {keep: 0.05, ratio: 0.25}}]
      search: [training.learning_rate, uplink.codecs.0.options.ratio, uplink.codecs.0.options.keep]
    low-rank:
      uplink.codecs: [{name: low-rank, options: {rank: 4}}]
      search: [training.learning_rate, uplink.codecs.0.options.rank]
    digital, 2 bits: {uplink.scheme: digital, uplink.options.bits: 2}
    digital:
      uplink: {scheme: digital, options: {bits: 1}}
      search: [training.learning_rate, uplink.options.bits]
    digital, top-k:
      uplink: {scheme: digital, codecs: [{name: top-k, options: {keep: 0.08, signs: true}}]}
      search: [training.learning_rate, uplink.codecs.0.options.keep]
    # The clients' learning rate hardly changes what these send, so their own steps are searched.
    sign:
      uplink: {scheme: truncated-inversion, options: {cutoff: 0.02}, codecs: [{name: sign, options: {step: 0.01}}]}
      search: [uplink.codecs.0.options.step, uplink.options.cutoff]
    fsk-vote:
      uplink: {scheme: fsk-vote, options: {step: 0.01, abstain: 0.2}}
      search: [uplink.options.step, uplink.options.abstain]
    private:
      uplink.codecs: [{name: private, options: {clip: 0.1}}]
      search: uplink.codecs.0.options.clip
search: {key: training.learning_rate, factors: [0.5, 1, 2], seeds: [1000]}
seeds: 5
reference: {method: mrc (default)}
accuracy_at: {channel_uses: [2e5]}
cost_to_reach: {uplink_symbols: [0.8], channel_uses: [0.8]}
figures:
  - {x: total_uplink_symbols, y: test_accuracy, panels: data.partition}
  - {x: total_channel_uses, y: test_accuracy, panels: data.partition}
  - {x: total_uplink_energy_mj, y: test_accuracy, panels: data.partition}
quick:
  note: "Quick form: a linear model, 4 APs, and 40,000 symbols."
  set:
    model.name: linear
    network: {aps: 4, side_m: 200}
    training: {local_steps: 2, learning_rate: 0.1, clip_norm: null, until: {uplink_symbols: 4e4}}
  accuracy_at: {channel_uses: [8e4]}
  cost_to_reach: {uplink_symbols: [0.75], channel_uses: [0.75]}
