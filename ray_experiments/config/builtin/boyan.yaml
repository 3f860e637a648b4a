description: Boyan's chain, which is on-policy.
task: boyan
runs: 50
steps: 3000
algorithms:
  TD: &basic {alpha: &alphas {log2: [-10, 0]}, lmbda: &lambdas [0, 0.5, 0.9]}
  GTD: &gradient {alpha: *alphas, lmbda: *lambdas, eta: [0.25, 1, 4]}
  GTD2: *gradient
  HTD: *gradient
  TDRC: *basic
  ETD: *basic
  Vtrace: *basic
