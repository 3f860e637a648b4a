def Damped(step, w, *, alpha, damping):
    return {"w": w + alpha * step.rho * step.td_error(w) * step.x / (1 + damping * (w @ w))}
