seed: 0
resume: null
threads: 1
logger:
  backend: csv
  project: rlcore
env:
  scenario_name: navigation
  max_steps: 10
  scenario:
    n_agents: 3
  continuous_actions: true
model:
  shared_parameters: true
  width: 4
  centralised_critic: true
collector:
  frames_per_batch: 40
  n_iters: 2
train:
  num_epochs: 1
  minibatch_size: 20
  lr: 0.002
  max_grad_norm: 10.0
  device: cpu
eval:
  evaluation_interval: 5
  evaluation_episodes: 2
  render: false
loss:
  gamma: 0.8
  tau: 0.01
  alpha_init: 0.01
  target_entropy_weight: 0.4
buffer:
  memory_size: 100000
