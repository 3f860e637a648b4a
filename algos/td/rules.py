"""The eleven off-policy TD rules.

A rule is a pure function. After the step come its state variables: vectors of the features'
length that start at zero, or scalars that start at their default. `w` holds the weights. Its
keyword-only arguments are its parameters. It returns the new state variables by name.

In the equations, x and x' are the features of this state and the next, γ and γ' the discounts on
the way into them, ρ = π/μ, and δ = r + γ'w·x' − w·x. A trailing ₋ marks the previous step's value.
Right-hand sides use the old w and v, and the new traces.

The order of a rule's arithmetic is part of its results' keys, so it must not be rearranged.
"""

from collections.abc import Callable

import numpy as np

from ray_experiments.algos.td.program import Scalar, Step, Vector

State = dict[str, Vector]


def TD(step: Step, w: Vector, z: Vector, *, alpha: Scalar, lmbda: Scalar) -> State:
    """Off-policy TD(λ), with importance sampling (Precup, Sutton and Dasgupta 2001).

    z ← ρ(γλz + x)
    w ← w + αδz
    """
    z = _update_trace(step, z, lmbda)
    return {"w": w + alpha * step.td_error(w) * z, "z": z}


def GTD(
    step: Step, w: Vector, v: Vector, z: Vector, *, alpha: Scalar, lmbda: Scalar, eta: Scalar
) -> State:
    """GTD(λ), also called TDC: TD(λ) with a gradient correction (Sutton et al. 2009).

    z ← ρ(γλz + x)
    w ← w + α(δz − γ'(1 − λ)(z·v)x')
    v ← v + ηα(δz − (x·v)x)
    """
    z = _update_trace(step, z, lmbda)
    delta = step.td_error(w)
    return {
        "w": w + alpha * (delta * z - _compute_correction(step, z, v, lmbda) * step.next_x),
        "v": v + eta * alpha * (delta * z - (step.x @ v) * step.x),
        "z": z,
    }


def GTD2(
    step: Step, w: Vector, v: Vector, z: Vector, *, alpha: Scalar, lmbda: Scalar, eta: Scalar
) -> State:
    """GTD2(λ), whose weights follow a learned estimate of the TD error (Sutton et al. 2009).

    z ← ρ(γλz + x)
    w ← w + α((x·v)x − γ'(1 − λ)(z·v)x')
    v ← v + ηα(δz − (x·v)x)
    """
    z = _update_trace(step, z, lmbda)
    return _take_saddle_step(step, w, v, {"w": w, "v": v, "z": z}, alpha, lmbda, eta)


def PGTD2(
    step: Step, w: Vector, v: Vector, z: Vector, *, alpha: Scalar, lmbda: Scalar, eta: Scalar
) -> State:
    """Proximal GTD2(λ), which takes its direction one GTD2 step ahead (Liu et al. 2015).

    One step of GTD2 gives z, w̃ and ṽ. With δ̃ the TD error at w̃:

    w ← w + α((x·ṽ)x − γ'(1 − λ)(z·ṽ)x')
    v ← v + ηα(δ̃z − (x·ṽ)x)
    """
    ahead = GTD2(step, w, v, z, alpha=alpha, lmbda=lmbda, eta=eta)
    return _take_saddle_step(step, w, v, ahead, alpha, lmbda, eta)


def HTD(
    step: Step,
    w: Vector,
    v: Vector,
    z: Vector,
    z_b: Vector,
    *,
    alpha: Scalar,
    lmbda: Scalar,
    eta: Scalar,
) -> State:
    """Hybrid TD(λ), whose gradient correction vanishes on-policy (White and White 2016).

    z ← ρ(γλz + x)
    z_b ← γλz_b + x
    w ← w + α(δz + (x − γ'x')((z − z_b)·v))
    v ← v + ηα(δz − (x − γ'x')(z_b·v))
    """
    z = _update_trace(step, z, lmbda)
    z_b = step.gamma * lmbda * z_b + step.x
    delta = step.td_error(w)
    difference = step.x - step.next_gamma * step.next_x
    return {
        "w": w + alpha * (delta * z + difference * ((z - z_b) @ v)),
        "v": v + eta * alpha * (delta * z - difference * (z_b @ v)),
        "z": z,
        "z_b": z_b,
    }


def TDRC(
    step: Step,
    w: Vector,
    v: Vector,
    z: Vector,
    *,
    alpha: Scalar,
    lmbda: Scalar,
    eta: Scalar = 1.0,
    tdrc_beta: Scalar,
) -> State:
    """TD with regularised corrections: GTD(λ) whose second weights decay (Ghiassian et al. 2020).

    z and w are as in GTD. With β for `tdrc_beta`:

    v ← v + ηα(δz − (x·v)x − βv)
    """
    new = GTD(step, w, v, z, alpha=alpha, lmbda=lmbda, eta=eta)
    return new | {"v": new["v"] - eta * alpha * tdrc_beta * v}


def ETD(
    step: Step, w: Vector, z: Vector, F: Scalar = 0.0, *, alpha: Scalar, lmbda: Scalar
) -> State:
    """Emphatic TD(λ), which weights updates by a follow-on trace (Sutton, Mahmood and White 2016).

    F ← γρ₋F + 1
    z ← ρ(γλz + (λ + (1 − λ)F)x)
    w ← w + αδz
    """
    return _update_emphatic(step, w, z, step.gamma * step.last_rho * F + 1, alpha, lmbda)


def ETDLB(
    step: Step, w: Vector, z: Vector, F: Scalar = 0.0, *, alpha: Scalar, lmbda: Scalar, beta: Scalar
) -> State:
    """Emphatic TD(λ, β), whose follow-on trace decays by β (Hallak et al. 2016).

    F ← βρ₋F + 1, or F ← 1 if γ = 0
    z ← ρ(γλz + (λ + (1 − λ)F)x)
    w ← w + αδz
    """
    return _update_emphatic(
        step, w, z, beta * (step.gamma > 0) * step.last_rho * F + 1, alpha, lmbda
    )


def TB(step: Step, w: Vector, z: Vector, *, alpha: Scalar, lmbda: Scalar) -> State:
    """Tree Backup(λ), whose trace decays by the target policy (Precup, Sutton and Singh 2000).

    z ← γλπ₋z + x
    w ← w + αρδz
    """
    return _update_with_decay(step, w, z, alpha * step.rho, decay=lmbda * step.last_pi)


def Vtrace(
    step: Step, w: Vector, z: Vector, *, alpha: Scalar, lmbda: Scalar, rho_bar: Scalar
) -> State:
    """V-trace(λ), which cuts the trace's importance ratios at 1 (Espeholt et al. 2018).

    z ← γλ min(1, ρ₋)z + x
    w ← w + α min(rho_bar, ρ)δz
    """
    step_size = alpha * np.minimum(rho_bar, step.rho)
    return _update_with_decay(step, w, z, step_size, decay=lmbda * np.minimum(1, step.last_rho))


def ABTD(
    step: Step,
    w: Vector,
    z: Vector,
    *,
    alpha: Scalar,
    zeta: Scalar,
    xi_zero: Scalar,
    xi_max: Scalar,
) -> State:
    """ABTD(ζ), whose bootstrapping depends on the action taken (Mahmood, Yu and Sutton 2017).

    ξ = 2ζξ₀ + max(0, 2ζ − 1)(ξ_max − 2ξ₀), where the task supplies ξ₀ and ξ_max
    ν₋ = min(ξ, 1/max(π₋, μ₋))
    z ← γν₋π₋z + x
    w ← w + αρδz
    """
    xi = 2 * zeta * xi_zero + np.maximum(0, 2 * zeta - 1) * (xi_max - 2 * xi_zero)
    nu = np.minimum(xi, 1 / np.maximum(step.last_pi, step.last_mu))
    return _update_with_decay(step, w, z, alpha * step.rho, decay=nu * step.last_pi)


def _update_trace(step: Step, z: Vector, lmbda: Scalar) -> Vector:
    """Return ρ(γλz + x), multiplied out because all instances share ρx."""
    return step.rho * step.gamma * lmbda * z + step.rho * step.x


def _compute_correction(step: Step, z: Vector, v: Vector, lmbda: Scalar) -> Scalar:
    """Return the gradient correction's coefficient on x'."""
    return step.next_gamma * (1 - lmbda) * (z @ v)


def _take_saddle_step(
    step: Step, w: Vector, v: Vector, at: State, alpha: Scalar, lmbda: Scalar, eta: Scalar
) -> State:
    """Step from (w, v) in GTD2's direction at the state `at`."""
    z, delta, expected = at["z"], step.td_error(at["w"]), step.x @ at["v"]
    correction = _compute_correction(step, z, at["v"], lmbda)
    return {
        "w": w + alpha * expected * step.x - alpha * correction * step.next_x,
        "v": v + eta * alpha * delta * z - eta * alpha * expected * step.x,
        "z": z,
    }


def _update_emphatic(
    step: Step, w: Vector, z: Vector, F: Scalar, alpha: Scalar, lmbda: Scalar
) -> State:
    """Apply the emphatic update, given the new follow-on trace F."""
    z = step.rho * (step.gamma * lmbda * z + (lmbda + (1 - lmbda) * F) * step.x)
    return {"w": w + alpha * step.td_error(w) * z, "z": z, "F": F}


def _update_with_decay(step: Step, w: Vector, z: Vector, step_size: Scalar, decay: Scalar) -> State:
    """Apply the update of the rules whose trace decays by `decay` in place of λρ."""
    z = step.gamma * decay * z + step.x
    return {"w": w + step_size * step.td_error(w) * z, "z": z}


RULES: dict[str, Callable[..., State]] = {
    rule.__name__: rule for rule in (TD, GTD, GTD2, PGTD2, HTD, TDRC, ETD, ETDLB, TB, Vtrace, ABTD)
}
