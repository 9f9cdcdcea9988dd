description: >-
  Two cells share the band. The first cell's clients are far from their AP, and the second cell disturbs them
  less if it backs off. The NMSE is that of the worse cell. This small model learns about as well under either.
base: demo
set:
  network:
    clients: 6
    aps: 2
    antennas: 1
    wrap: false
    shadowing_db: 0
    ap_positions_m: [[100, 250], [300, 250]]
    client_positions_m: [[200, 240], [200, 250], [200, 260], [280, 240], [280, 250], [280, 260]]
  channel: {model: tdl, tdl_profile: D}  # with a line of sight, so that inverting a channel is affordable
  model.name: linear
  training: {loop: "two_cells:play", rounds: 15, learning_rate: 0.01}
  uplink.scheme: two_cells:Inversion
vary:
  power:
    full: {uplink.options.balance: false}
    balanced: {uplink.options.balance: true}
seeds: 3
figures: [{x: round, y: uplink_nmse_db}, {x: round, y: worse_loss}]
