description: >-
  Four clients' QAM symbols, added in the air. Once rounding removes the noise, only the quantiser's error is left.
base: demo
measure: link
trials: 2
set:
  network: {clients: 4, aps: 1, antennas: 4, client_gain_db: [-60, -60]}
  uplink: {scheme: "digital_sum:DigitalSum", pilot_boost_db: 20}
vary:
  channel.snr_db: [5, 10, 15, 20, 25, 30, 35]
  modulation:
    16-QAM: {uplink.options.side: 4}
    64-QAM: {uplink.options.side: 8}
seeds: 3
figures: [{x: channel.snr_db, y: symbol_error_rate}, {x: channel.snr_db, y: uplink_nmse_db}]
