# Error and accuracy against the clients' speed. docs/motion.md has the result.
description: >-
  The reference bench with perfect radios and an ideal downlink: 4 clients, 2 APs of 2 antennas, 915 MHz.
  Damaged sums are accepted, so that every scheme goes on, and is judged by its error.
base: virtual-lab
set:
  backend: sionna
  training.rounds: 20
  channel.round_interval_s: 5
  downlink.scheme: ideal
  faults.on_spoiled: accept
vary:
  uplink.scheme: [mrc, mmse, aligned, fsk-vote]
  channel.speed_m_s: [0, 0.5, 1.5, 5, 15, 30]
seeds: 5
figures:
  - {x: channel.speed_m_s, y: uplink_nmse_db}
  - {x: channel.speed_m_s, y: test_accuracy}
quick:
  note: "Quick form: a linear model, 5 rounds and three speeds."
  set: {model.name: linear, training.rounds: 5}
  vary:
    channel.speed_m_s: [0, 1.5, 30]
  seeds: 2
