set:
  data.name: stored_parts_2:blobs
  model.name: linear
  training.rounds: 2
  network.clients: 3
  network.aps: 1
vary:
  uplink.scheme: [ideal, mmse]
figures: [{y: uplink_nmse_db}]
