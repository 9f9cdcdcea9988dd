description: A transceiver that was trained in torch, on virtual radios beside the best known rule and a common baseline.
base: virtual-lab
measure: link
trials: 8
set:
  network: {aps: 1, antennas: 1, client_gain_db: [-60, -60]}
  model.name: linear
  downlink.scheme: ideal
vary:
  transceiver:
    learnt: {uplink.scheme: "transceiver:Learnt"}  # trained at 20 dB
    power-control: {uplink.scheme: power-control}
    truncated-inversion: {uplink.scheme: truncated-inversion}
  channel.snr_db: [15, 20, 25]
figures: [{x: channel.snr_db, y: uplink_nmse_db}]
