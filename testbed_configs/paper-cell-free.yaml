# Sifaou and Li's cell-free MRC on the full MNIST, as published, its bias included.
# [paper] marks the publication's values, [source] those of the work that it builds on
# (Bjornson and Sanguinetti, 2020), and [assumed] those that neither states.
backend: sionna
data: {name: mnist, partition: iid}  # [paper]; downloaded unless `dir` is set
model: {name: cnn-mnist}             # [paper] 454,922 parameters
training: {rounds: 300, local_steps: 12, batch_size: 50, learning_rate: 0.01}  # [paper]
network:
  clients: 20               # [assumed] the paper varies it
  aps: 100                  # [paper]
  antennas: 4               # [paper]
  side_m: 2000              # [paper]
  path_loss_exponent: 3.76  # [paper]
  shadowing_db: 10          # [paper]
  gain_at_1m_db: -35.3      # [source]
  height_m: 10              # [source]
  angular_spread_deg: 20    # [source]
  pilots: 10                # [source]
  association: scalable     # [source]
channel: {model: rayleigh, coherence_tones: 1, coherence_symbols: 1}  # [paper] a new channel for every symbol
ofdm:
  tones: model                  # [paper] S = d / 2
  subcarrier_spacing_hz: 15000  # [paper]
  fft_size: 1024                # [assumed] LTE's share of cyclic prefix; it enters the airtime only
  cyclic_prefix: 72
uplink:
  scheme: paper-mrc
  csi: mmse            # [paper] in its experiments; `additive` is its eq. 9
  power_dbm: 10        # [paper] as a mean over rounds. Its fixed alpha is not stated: set `alpha` to fix one
  pilot_power_dbm: 20  # [source] per subcarrier
  noise_figure_db: 7   # [paper]
  scramble: false
downlink: {scheme: ideal}  # [paper]
