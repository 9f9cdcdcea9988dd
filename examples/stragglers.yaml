description: >-
  Ten clients with unlike data take up to 4 s to train. A short deadline never hears the slow ones, and a long
  one waits for them in every round. Asynchronous updates do neither.
base: demo
set:
  network.clients: 10
  data.partition: dirichlet
  model.name: linear
  training: {scheduler: "stragglers:Deadline", algorithm: "stragglers:Pending", learning_rate: 0.002}
  training.rounds: 100
  training.until: {elapsed_s: 41}
vary:
  server:
    deadline of 1 s: {training.scheduler_options.deadline_s: 1}
    deadline of 4 s: {training.scheduler_options.deadline_s: 4}
    asynchronous: {training.scheduler_options: {deadline_s: 1, asynchronous: true}}
  training.scheduler_options.budget_mw: [0.003, 1]
seeds: 3
accuracy_at: {elapsed_s: [20, 40]}
figures: [{x: total_elapsed_s, y: test_accuracy, panels: training.scheduler_options.budget_mw}]
