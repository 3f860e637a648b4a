description: "The Collision paper's grid: eleven algorithms, 16,416 instances."
task: collision
runs: 50
steps: 20000
algorithms:
  TD: &basic
    alpha: &alphas {log2: [-18, 0]}
    lmbda: &lambdas [0, 0.1, 0.2, 0.3, 0.5, 0.75, 0.875, 0.9, 0.9375, 0.96875, 0.984375, 1]
  GTD: &gradient {alpha: *alphas, lmbda: *lambdas, eta: {log2: [-6, 8]}}
  GTD2: *gradient
  PGTD2: *gradient
  HTD: *gradient
  TDRC: *basic
  ETD: *basic
  ETDLB: {alpha: *alphas, lmbda: *lambdas, beta: [0, 0.2, 0.4, 0.6, 0.8, 1]}
  TB: *basic
  Vtrace: *basic
  ABTD: {alpha: *alphas, zeta: *lambdas}
