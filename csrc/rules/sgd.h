// SGD. Only the rule with momentum has a buffer.
#pragma once

template <bool Momentum>
struct Sgd {
  float lr, decay, direction, kept, rate, grad_share, buffer_share;

  HS_INLINE Sgd(const Hyper& h, i64 step)
      : lr(h.lr),
        decay(h.weight_decay),
        direction(h.maximize ? -1 : 1),
        kept(step == 1 ? 0 : h.momentum),
        rate(step == 1 ? 1 : 1 - h.dampening),
        grad_share(h.nesterov ? 1 : 0),
        buffer_share(h.nesterov ? h.momentum : 1) {}

  HS_INLINE Real delta(Real weight, Real grad, Real* moments) const {
    grad = direction * grad + decay * weight;
    if constexpr (Momentum) {
      moments[0] = kept * moments[0] + rate * grad;
      grad = grad_share * grad + buffer_share * moments[0];
    }
    return -lr * grad;
  }
};
