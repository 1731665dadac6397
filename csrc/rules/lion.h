// Lion.
#pragma once

struct Lion {
  float lr, decay, rate1, rate2;

  HS_INLINE Lion(const Hyper& h, i64)
      : lr(h.lr), decay(h.weight_decay), rate1(1 - h.beta1), rate2(1 - h.beta2) {}

  HS_INLINE Real delta(Real weight, Real grad, Real* moments) const {
    const Real news = grad - moments[0], direction = sign(moments[0] + rate1 * news);
    moments[0] += rate2 * news;
    return -lr * (direction + decay * weight);
  }
};
