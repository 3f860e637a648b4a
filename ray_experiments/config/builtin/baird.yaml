description: Baird's counterexample, on which TD diverges and the gradient methods do not.
task: baird
runs: 20
steps: 20000
select: final
algorithms:
  TD: &basic {alpha: &alphas {log2: [-14, -4]}}
  GTD: &gradient {alpha: *alphas, eta: [1, 4, 16]}
  GTD2: *gradient
  PGTD2: *gradient
  HTD: *gradient
  TDRC: *basic
  ETD: *basic
