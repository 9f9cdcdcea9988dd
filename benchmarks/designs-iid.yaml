description: The slides' three designs beside error-free links, on 16 antennas at 2 to 3 km.
base: paper-beamforming
set:
  network: {antennas: 16, ring_m: [2000, 3000]}
  training: {rounds: 50, local_steps: 5, batch_size: 20, learning_rate: 0.02, evaluate_every: 25}
vary:
  design:
    error-free: {uplink.scheme: ideal, downlink.scheme: ideal}
    joint: {beams.design: joint}
    separate: {beams.design: separate}
    random: {beams.design: random}
seeds: 5
figures: [{x: round, y: test_accuracy}]
