description: Two clusters with five digits each. A cloud that averages less often learns more for each bit of backhaul.
base: demo
set:
  network: {clients: 10, aps: 2, antennas: 8, client_gain_db: [-105, -95]}
  data.partition: one-class
  model.name: linear
  training: {loop: "hierarchical:play", rounds: 30, learning_rate: 0.003}
  uplink.scheme: mmse
vary:
  training.loop_options.period: [1, 3, 10]
seeds: 3
figures: [{x: round, y: test_accuracy}, {x: total_backhaul_bits, y: test_accuracy}]
