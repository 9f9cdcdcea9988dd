measure: link
trials: 2
set: {data.name: "stored_parts:blobs", model.name: linear, network.clients: 3, network.aps: 1}
figures: [{x: uplink_nmse_db, y: cdf}]
