description: Four receivers on 25 clients and 25 four-antenna APs, over 500 by 500 m.
base: demo
measure: link
trials: 1
set: {network: {clients: 25, aps: 25, pilots: 10}, uplink.pilot_power_dbm: 0}
vary:
  uplink.scheme: [paper-mrc, mrc, local-mmse, mmse]
  uplink.power_dbm: [-30, -20, -10, 0, 10]
seeds: 10
figures: [{x: uplink.power_dbm, y: uplink_nmse_db}]
