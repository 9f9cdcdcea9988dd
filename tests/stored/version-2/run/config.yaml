name: virtual-lab
seed: 0
backend: sionna-waveform
device: cpu
clock: shared
record: true
tensorboard: false
data:
  name: stored_parts_2:items
  dir: null
  options: {}
  collate: null
  augment: false
  partition: iid
  partition_options: {}
  shards_per_client: 2
  concentration: 0.5
  train_samples: null
  test_samples: null
model:
  name: stored_parts_2:partly_frozen
  options: {}
  norm: group
training:
  rounds: 1
  until: {}
  local_steps: 2
  local_epochs: null
  batch_size: 20
  learning_rate: 0.1
  lr_schedule: null
  lr_schedule_options: {}
  optimizer: sgd
  optimizer_options: {}
  keep_optimizer_state: false
  clip_norm: null
  server_optimizer: null
  server_optimizer_options: {}
  algorithm: fedavg
  algorithm_options: {}
  loss: null
  loss_options: {}
  metrics: {}
  on_round: null
  scheduler: all
  participants: null
  scheduler_options: {}
  evaluate_every: 1
  precision: float32
network:
  clients: 2
  aps: 1
  antennas: 2
  pilots: null
  side_m: 500.0
  wrap: true
  ap_layout: random
  ring_m: null
  client_positions_m: null
  ap_positions_m: null
  height_m: 10.0
  gain_at_1m_db: -35.3
  path_loss_exponent: 3.76
  shadowing_db: 10.0
  client_gain_db:
  - -65.0
  - -55.0
  angular_spread_deg: 20.0
  file: null
  variable: null
  axes: null
  level_db: null
  association: scalable
  threshold_db: -40.0
channel:
  model: taps
  options: {}
  tap_delays_samples:
  - 0.0
  - 1.0
  - 2.0
  tap_powers_db:
  - 0.0
  - -4.0
  - -8.0
  tdl_profile: A
  delay_spread_s: 1e-07
  speed_m_s: 0.0
  round_interval_s: null
  file: null
  variable: null
  axes: null
  level_db: null
  frequencies_hz: null
  delays_s: null
  scene: simple_street_canyon
  max_depth: 3
  rays: 1000000
  diffraction: false
  static: false
  reciprocal: false
  snr_db: 30.0
  coherence_tones: 4
  coherence_symbols: null
  shortcuts: true
ofdm:
  tones: 52
  downlink_tones: null
  fft_size: 64
  dc_tones: 1
  cyclic_prefix: 16
  subcarrier_spacing_hz: 15625.0
  carrier_hz: 915000000.0
  backoff_db: 12.0
  tracking_period: null
  burst_symbols: null
uplink:
  scheme: mmse
  options: {}
  codecs:
  - name: stored_parts_2:Feedback
    options: {}
  csi: mmse
  power_dbm: 10.0
  alpha: null
  pilot_boost_db: 3.0
  pilot_power_dbm: null
  noise_figure_db: 7.0
  scramble: true
  payload: null
downlink:
  scheme: ideal
  options: {}
  csi: null
  power_dbm: 10.0
  pilot_boost_db: 3.0
  noise_figure_db: 7.0
  full_model_every: 1
beams:
  design: unbiased
  drift_weight: 0.25
  smoothness: 10.0
faults:
  on_missing: retry
  on_spoiled: retry
  retries: 3
  min_clients: 1
  error_floor_db: -15.0
hosts:
  turnaround_s: 0.005
  planning_s: 0.05
  message_s: 0.0005
  network_bits_s: 1000000000.0
impairments:
  enabled: true
  timing_offset_samples: 3.0
  latency_samples: 0.0
  clock_offset_s: null
  frequency_offset_ppm: null
  phase_walk_deg_sqrt_s: null
  frequency_walk_hz_sqrt_s: null
  jitter_deg: null
  drift_deg_s: null
  chain_phase_deg: 180.0
  chain_gain_db: 0.0
  iq_gain_db: 0.38
  iq_phase_deg: 2.5
  leakage_dbfs: -50.0
  amplifier_saturation_dbfs: null
  amplifier_smoothness: 2.0
  converter_bits: 12
  clipping: true
  full_scale_dbm: 22.0
  rx_full_scale_dbm: null
  gap_s: null
  noise_dbm: {}
usrp:
  driver: uhd
  key: null
  lead_time_s: 0.05
  timeout_s: 5.0
  setup_timeout_s: 90.0
  rejoin_s: 20.0
  virtual: true
  virtual_model: b210
  virtual_faults: {}
  virtual_environment: null
  virtual_air: null
radios: {}
edge:
  enabled: false
  audit: false
  deadline_s: 300.0
replay:
  dir: null
  combiner: null
  options: {}
