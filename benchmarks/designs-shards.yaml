description: The default beside error-free links and the slides' joint design, with two label shards a client.
set:
  data: {name: mnist, partition: shards}
  training: {rounds: 50, local_steps: 5, batch_size: 20, learning_rate: 0.02, evaluate_every: 25}
vary:
  design:
    error-free: {base: beamforming, uplink.scheme: ideal, downlink.scheme: ideal}
    unbiased: {base: beamforming}
    joint: {base: paper-beamforming}
seeds: 5
figures: [{x: round, y: test_accuracy}]
