defaults: [schema, _self_]

seed: 0
env:
  scenario_name: navigation
  max_steps: 100
  scenario:
    n_agents: 3
model:
  shared_parameters: true
  width: 32
collector:
  frames_per_batch: 3000
  n_iters: 20
loss:
  gamma: 0.9
  tau: 0.03
exploration:
  start: 0.8
  end: 0.05
  frames: 30000
train:
  num_epochs: 10
  minibatch_size: 400
  lr: 2e-3
  max_grad_norm: 10.0
  device: cpu
eval:
  evaluation_interval: 5
  evaluation_episodes: 100
  render: false
logger:
  backend: csv
