"""What every loss and estimator is made of: keys, coefficients, networks, outputs, and the updaters of targets."""
