# The settings of Tianshou's MuJoCo benchmark, for 30,000 steps after the random ones.
algorithm: sac
env: HalfCheetah-v4
iterations: 400
frames_per_batch: 100
updates: 100
random_steps: 10000
width: 256
batch_size: 256
buffer_size: 1000000
gamma: 0.99
tau: 0.005
alpha: 0.2
learn_alpha: false
eval_interval: 50
