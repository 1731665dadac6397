// LAMB. `delta` is the update before the trust ratio; the kernel multiplies it by `layer_factor`.
#pragma once

#include "rules/adam.h"

struct Lamb {
  AdamMoments averages;
  float lr, correction, eps, coupled_decay, decoupled_decay;
  bool adaptive;

  HS_INLINE Lamb(const Hyper& h, i64 step) : averages(h.beta1, h.beta2), lr(h.lr) {
    const double c1 = h.bias_correction ? 1 - power(h.beta1, step) : 1;
    const double root_c2 = h.bias_correction ? sqrt(1 - power(h.beta2, step)) : 1;
    correction = root_c2 / c1;
    eps = h.eps * root_c2;
    coupled_decay = h.adam_w_mode ? 0 : h.weight_decay;
    decoupled_decay = h.adam_w_mode ? h.weight_decay : 0;
    adaptive = h.use_nvlamb || h.weight_decay != 0;
    if (!h.grad_averaging) averages.rate1 = 1;
  }

  HS_INLINE Real delta(Real weight, Real grad, Real* moments) const {
    averages.advance<false>(grad + coupled_decay * weight, moments);
    return correction * quotient(moments[0], sqrt(moments[1]) + eps) + decoupled_decay * weight;
  }

  HS_INLINE float layer_factor(double weight_norm, double delta_norm) const {
    return adaptive && weight_norm > 0 && delta_norm > 0 ? -lr * (weight_norm / delta_norm) : -lr;
  }
};
