# The settings of Tianshou's MuJoCo benchmark, for its first 307,200 steps.
env: HalfCheetah-v4
envs: 64
steps: 32
iterations: 150
minibatch_size: 64
lr: 3.0e-4
final_lr: 2.7e-4  # It would reach zero after ten times as many steps.
normalize_advantage: false
eval_interval: 15
eval_samples: true
compile: true
