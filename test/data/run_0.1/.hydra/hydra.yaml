# Cut down to what is read.
hydra:
  job:
    name: options
    config_name: sac
