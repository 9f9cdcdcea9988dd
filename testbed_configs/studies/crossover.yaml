# When does adding in the air win? docs/comparison.md has the result.
description: >-
  What the best analog and the best digital uplink take to train a linear model to 85% accuracy, on one AP, through
  multipath, with real frames. All clients send in every round. At each point, each link is the alternative and the
  settings that took the fewest channel uses under the search's seed. The digital link's bits are assumed to arrive.
base: demo
set:
  model.name: linear
  training: {rounds: 30, local_steps: 2, learning_rate: 0.1, until: {test_accuracy: 0.85}}
  # At -10 dBm, the clients' mean SNRs at one antenna run from -2 to 18 dB.
  network: {aps: 1, client_gain_db: [-100, -80]}
  channel.model: taps
  faults: {on_missing: proceed, on_spoiled: accept}
vary:
  network.clients: [10, 20, 100, 1000]
  uplink.power_dbm: [-30, -20, -10, 10]
  network.antennas: [1, 10, 100]
  link:
    analog:
      best_of:
        - {name: mrc, network.pilots: 1}
        - name: mrc, low-rank
          network.pilots: 1
          uplink.codecs: [{name: low-rank, options: {rank: 4}}]
          search: [training.learning_rate, uplink.codecs.0.options.rank]
        - {name: reciprocal, uplink.scheme: aligned, beams.design: reciprocal, channel.reciprocal: true}
    digital:
      uplink.scheme: digital
      best_of:
        - {name: whole, uplink.options.bits: 1, search: [training.learning_rate, uplink.options.bits]}
        - name: top-k
          uplink.codecs: [{name: top-k, options: {keep: 0.05, signs: true}}]
          search: [training.learning_rate, uplink.codecs.0.options.keep]
around: {network.clients: 20, uplink.power_dbm: -10, network.antennas: 10}
search: {factors: [0.5, 1, 2], seeds: [1000], cost: channel_uses}
seeds: 5
reference: {link: analog}
cost_to_reach: {channel_uses: 0.85, uplink_symbols: 0.85, uplink_energy_mj: 0.85}
figures:
  - {x: total_channel_uses, y: test_accuracy, panels: link}
quick:
  note: "Quick form: up to 100 clients, three powers and three seeds."
  vary:
    network.clients: [10, 20, 100]
    uplink.power_dbm: [-30, -10, 10]
  seeds: 3
