# The demo's task in a ray-traced street. It needs the extra `sionna-rt`; see docs/sites.md.
backend: sionna
data: {name: mnist-5k, partition: iid}
model: {name: cnn-small}
training: {rounds: 30, local_steps: 5, batch_size: 20, learning_rate: 0.1}
network:  # [x, y, z] in the scene; the street runs along x. With `null`, radios stand at random
  client_positions_m: [[-45, 2, 1.5], [-5, -4, 1.5], [12, 5, 1.5], [50, -2, 1.5]]
  ap_positions_m: [[-30, 0, 10], [30, 3, 10]]
  antennas: 2
channel:
  model: scene
  scene: simple_street_canyon
  rays: 100000  # enough for its six plain blocks
ofdm: {carrier_hz: 3.5e9}
uplink: {scheme: mmse, power_dbm: 10}
downlink: {scheme: ideal}
