// Muon's two kernels. The matrix products between them are in optimizers/muon/newton_schulz.py.
#pragma once

// Advances the momentum, and returns what is to be orthogonalised.
struct MuonDirection {
  float kept, rate, buffer_share, grad_share;

  template <class H>
  HS_INLINE MuonDirection(const H& h, i64)
      : kept(h.momentum),
        rate(1 - h.momentum),
        buffer_share(h.nesterov ? h.momentum : 1),
        grad_share(h.nesterov ? 1 - h.momentum : 0) {}

  HS_INLINE Real delta(Real, Real grad, Real* moments) const {
    grad = finite_or_zero(grad);  // the products would spread one bad element over the whole matrix
    moments[0] = kept * moments[0] + rate * grad;
    return buffer_share * moments[0] + grad_share * grad;
  }
};

// Its gradient is the orthogonalised direction.
struct MuonStep {
  float lr, decay;

  template <class H>
  HS_INLINE MuonStep(const H& h, i64) : lr(h.lr), decay(h.lr * h.weight_decay) {}

  HS_INLINE Real delta(Real weight, Real direction, Real*) const { return -decay * weight - lr * direction; }
};
