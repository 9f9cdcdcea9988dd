# The joint downlink and uplink design of Zhang, Dong, Liang, Afana and Ahmed, as on their slides.
# It sends whole models on both links, and silences most clients.
# [slides] marks their values, and [assumed] those that they do not state.
backend: sionna
data: {name: mnist, partition: iid}  # [slides]; downloaded unless `dir` is set
model: {name: cnn-small}             # [slides] 13,610 parameters
training:
  rounds: 50            # [assumed]
  local_steps: 5        # [assumed] J
  batch_size: 100       # [slides] 2000 / K
  learning_rate: 0.002  # [slides] 1 / (10 J L), with L = 10 [assumed]
network:  # [assumed] all of it
  clients: 20
  aps: 1
  antennas: 64
  ring_m: [1000, 1500]
  side_m: 6000
  gain_at_1m_db: -34.2  # -139.2 dB at 1 km
  path_loss_exponent: 3.5
  shadowing_db: 8
  angular_spread_deg: null
channel:  # [slides] one flat channel a round, the same on both links
  model: rayleigh
  coherence_tones: null
  coherence_symbols: null
  reciprocal: true
ofdm:
  subcarrier_spacing_hz: 15000
  tones: 67            # [assumed] 1 MHz
  downlink_tones: 667  # [slides] 10 MHz
  fft_size: 1024
  cyclic_prefix: 72
# The slides give a model of D values the energy of D symbols, but send it on D / 2: 3 dB over their power limits.
uplink:
  scheme: aligned
  csi: perfect        # [slides]
  payload: models     # [slides]
  power_dbm: 26.01    # [slides] 23 dBm, and those 3 dB
  noise_figure_db: 2  # [assumed]
  scramble: false
downlink:
  scheme: multicast
  power_dbm: 50.01    # [slides] 47 dBm, and those 3 dB
  noise_figure_db: 8  # [assumed]
beams: {design: joint, drift_weight: 0.25, smoothness: 10}  # c follows from eta J L = 0.1
