# The settings of Tianshou's MuJoCo benchmark, for 30,000 steps after the random ones.
algorithm: td3
env: HalfCheetah-v4
iterations: 550
frames_per_batch: 100
updates: 100
random_steps: 25000
width: 256
batch_size: 256
buffer_size: 1000000
lr: 3.0e-4
gamma: 0.99
tau: 0.0025  # 0.005 at every second update.
exploration_share: 0.1
eval_interval: 50
