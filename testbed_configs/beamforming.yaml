# A beamformed round trip at one 64-antenna station, with every client at its data weight.
backend: sionna
data: {name: mnist-5k, partition: shards}  # two label shards a client; `name: mnist` is the full set
model: {name: cnn-small}
training: {rounds: 50, local_steps: 5, batch_size: 20, learning_rate: 0.02}
network:
  clients: 20
  aps: 1
  antennas: 64
  ring_m: [1000, 1500]
  side_m: 6000
  gain_at_1m_db: -34.2  # -139.2 dB at 1 km
  path_loss_exponent: 3.5
  shadowing_db: 8
  angular_spread_deg: null
channel: {model: rayleigh, coherence_tones: null, coherence_symbols: null}  # flat, drawn each round
ofdm:  # LTE: 1 MHz up, 10 MHz down
  subcarrier_spacing_hz: 15000
  tones: 67
  downlink_tones: 667
  fft_size: 1024
  cyclic_prefix: 72
uplink: {scheme: aligned, csi: mmse, power_dbm: 23, noise_figure_db: 2}
downlink: {scheme: multicast, power_dbm: 47, noise_figure_db: 8}
beams: {design: unbiased}
