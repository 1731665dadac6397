// Lion.
#pragma once

struct Lion {
  float lr, decay, beta1, beta2, rate1, rate2;

  HS_INLINE Lion(const Hyper& h, i64)
      : lr(h.lr),
        decay(h.weight_decay),
        beta1(h.beta1),
        beta2(h.beta2),
        rate1(1 - h.beta1),
        rate2(1 - h.beta2) {}

  HS_INLINE Real delta(Real weight, Real grad, Real* moments) const {
    const Real direction = sign(beta1 * moments[0] + rate1 * grad);
    moments[0] = beta2 * moments[0] + rate2 * grad;
    return -lr * (direction + decay * weight);
  }
};
