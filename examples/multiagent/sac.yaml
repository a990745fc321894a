env:
  scenario_name: navigation
  max_steps: 100
  scenario: {}  # Its own arguments. n_agents is 3 for those of VMAS's scenarios that take it.
model:
  shared_parameters: true
  width: 64
  centralised_critic: true
collector:
  frames_per_batch: 3000
  n_iters: 25
loss:
  gamma: 0.9
  tau: 0.01
  alpha_init: 0.01
  target_entropy_weight: 0.4  # For discrete actions: a share of the largest entropy.
  climb_own_value: false  # For continuous actions. With discrete ones each agent always does.
buffer:
  memory_size: 100000
train:
  num_epochs: 12
  minibatch_size: 256
  lr: 1e-3
  max_grad_norm: 10.0
  device: cpu
eval:
  evaluation_interval: 5
  evaluation_episodes: 100
  render: false
