description: >-
  Four of eight clients are summed at a four-antenna AP. Steering the surface lowers the error, at the price of
  airtime.
base: demo
measure: link
trials: 5
set:
  network: {clients: 8, aps: 1, antennas: 4, client_gain_db: [-125, -115]}
  channel: {model: "surface:Surface", options: {elements: 16}}
  uplink.scheme: aligned
vary:
  design:
    joint: {training: {scheduler: "surface:JointDesign", scheduler_options: {elements: 16, participants: 4}}}
    surface not steered: {training: {scheduler: best-channel, participants: 4}}
  uplink.power_dbm: [5, 10, 15]
seeds: 3
figures:
  - {x: uplink.power_dbm, y: uplink_nmse_db}
  - {x: airtime_s, y: uplink_nmse_db, title: The soundings take airtime}
