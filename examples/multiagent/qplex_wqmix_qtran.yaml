env:
  scenario_name: navigation
  max_steps: 100
  scenario: {}  # Its own arguments. n_agents is 3 for those of VMAS's scenarios that take it.
model:
  shared_parameters: true
  width: 64
collector:
  frames_per_batch: 3000
  n_iters: 20
loss:
  algorithm: qplex
  gamma: 0.9
  tau: 0.01
  alpha: 0.1  # Weighted QMIX's small weight.
  nopt_coeff: 1.0  # QTRAN's weight on the constraint at the stored action.
exploration:
  start: 0.8
  end: 0.05
  frames: 30000
buffer:
  memory_size: 100000
train:
  num_epochs: 16
  minibatch_size: 256
  lr: 1e-3
  max_grad_norm: 10.0
  device: cpu
eval:
  evaluation_interval: 5
  evaluation_episodes: 100
  render: false
