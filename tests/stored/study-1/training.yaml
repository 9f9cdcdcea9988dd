set:
  data.name: stored_parts:blobs
  model.name: linear
  training.rounds: 2
  network.clients: 3
  network.aps: 1
vary:
  link:
    exact: {uplink.scheme: ideal, uplink.payload: models}
    lossy: {uplink.scheme: aligned, downlink.scheme: multicast, beams.design: joint}
figures: [{y: uplink_nmse_db}]
