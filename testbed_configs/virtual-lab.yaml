# The reference bench on virtual USRPs: real node processes and drivers over a simulated air.
# With `backend: sionna-waveform` the same bench runs in one process.
backend: usrp
usrp: {driver: uhd, virtual: true}
clock: shared
data: {name: mnist-5k, partition: iid}
model: {name: cnn-small}
training: {rounds: 30, local_steps: 5, batch_size: 20, learning_rate: 0.1}
network:
  clients: 4
  aps: 2
  antennas: 2
  client_gain_db: [-65, -55]  # within 5 dB of -60 dB
channel:
  model: taps  # Rayleigh taps at 0, 1 and 2 samples, drawn each round
  snr_db: 30
ofdm: {carrier_hz: 915e6, subcarrier_spacing_hz: 15625, fft_size: 64, tones: 52, cyclic_prefix: 16, backoff_db: 12}
uplink: {scheme: aligned, power_dbm: 10}
downlink: {scheme: multicast, power_dbm: 10}
