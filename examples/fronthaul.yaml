description: The error of a sum against the bits that the APs send. It falls by about 6 dB a bit, until the air's own is left.
base: demo
measure: link
trials: 2
set: {network: {clients: 4, side_m: 200}, uplink.scheme: "fronthaul:Quantised"}
vary:
  uplink.options.bits: [1, 2, 3, 4, 6, 8]
  network.aps: [4, 16]
seeds: 3
figures:
  - {x: fronthaul_bits, y: uplink_nmse_db, along: uplink.options.bits}
  - {x: uplink.options.bits, y: uplink_nmse_db}
