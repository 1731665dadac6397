// The three Adams. They share their moments and differ in where eps, the bias correction and the decay enter.
#pragma once

struct AdamMoments {
  float beta1, beta2, rate1, rate2;

  HS_INLINE AdamMoments(double b1, double b2) : beta1(b1), beta2(b2), rate1(1 - b1), rate2(1 - b2) {}

  template <bool Amsgrad>
  HS_INLINE void advance(Real grad, Real* moments) const {
    moments[0] = beta1 * moments[0] + rate1 * grad;
    moments[1] = beta2 * moments[1] + rate2 * grad * grad;
    if constexpr (Amsgrad) moments[2] = max(moments[2], moments[1]);
  }
};

// Keeps moments of 8 bits or fewer from causing a huge step. Their rounding errors are independent, so a
// first moment can be far too large for its second. What a step holds back stays in the first moment for
// later steps, because dropping it, or raising the second moment, would slow quiet elements on average.
// optimizers/common/adam_family.py has the same in torch ops.
struct StepBound {
  float largest_ratio, deferral;  // the first is of |m| to the root of v

  // `gain` is how much more than 1 - beta1 a gradient weighs in m.
  HS_INLINE void set(double beta1, double beta2, i64 step, double gain = 1) {
    // In units of lr. Exact Adam answers one lone gradient with a step of (1 - beta1) / sqrt(1 - beta2).
    const double lone = 1.25 * (1 - beta1) / sqrt(1 - beta2),
                 largest = gain * (float(lone) > 4.9f ? lone : 4.9);
    largest_ratio = largest * (1 - power(beta1, step)) / sqrt(1 - power(beta2, step));
    // What is held back fades as fast as the root can. Any slower, and it might never be used up.
    deferral = beta1 > 0 && sqrt(beta2) > beta1 ? sqrt(beta2) / beta1 - 1 : 0;
  }

  // Returns the first moment to step by.
  template <bool Amsgrad>
  HS_INLINE Real apply(Real* moments) const {
    if constexpr (!kCoarseMoments) return moments[0];
    const Real limit = sqrt(moments[Amsgrad ? 2 : 1]) * largest_ratio;
    // A coarse root is never far below the first moment's smallest code, but the finely stored maximum can
    // be.
    const Real first = Amsgrad ? within(moments[0], limit * 4.0f) : moments[0],
               allowed = within(first, limit);
    moments[0] = first + deferral * (first - allowed);
    return allowed;
  }

  static HS_INLINE Real within(Real x, Real limit) { return min(limit, max(-limit, x)); }
};

// delta = -decay weight - step_size m / (sqrt(v) + eps), which every Adam can be brought to.
template <bool Amsgrad, bool EpsInsideSqrt = false>
struct AdamStep {
  AdamMoments averages;
  StepBound bound;
  float step_size, decay, eps;

  template <class H>
  HS_INLINE AdamStep(const H& h, i64 step)
      : averages(h.beta1, h.beta2), decay(h.lr * h.weight_decay), eps(h.eps) {
    bound.set(h.beta1, h.beta2, step);
  }

  HS_INLINE Real delta(Real weight, Real grad, Real* moments) const {
    averages.advance<Amsgrad>(grad, moments);
    const Real first = bound.apply<Amsgrad>(moments), second = moments[Amsgrad ? 2 : 1];
    const Real denominator = EpsInsideSqrt ? sqrt(second + eps) : sqrt(second) + eps;
    return -decay * weight - step_size * quotient(first, denominator);
  }
};

template <class H>
HS_INLINE double corrected_lr(const H& h, i64 step) {
  return h.lr * sqrt(1 - power(h.beta2, step)) / (1 - power(h.beta1, step));
}

template <bool Amsgrad>
struct FairseqAdam : AdamStep<Amsgrad> {
  HS_INLINE FairseqAdam(const Hyper& h, i64 step) : AdamStep<Amsgrad>(h, step) {
    this->step_size = corrected_lr(h, step);
  }
};

template <bool Amsgrad, bool Maximize>
struct AdamW : AdamStep<Amsgrad> {
  HS_INLINE AdamW(const Hyper& h, i64 step) : AdamStep<Amsgrad>(h, step) {
    this->step_size = corrected_lr(h, step);
    this->eps = h.eps * sqrt(1 - power(h.beta2, step));
    if (Maximize) this->averages.rate1 = -this->averages.rate1;
  }
};

template <bool BiasCorrection, bool EpsInsideSqrt>
struct JukeboxAdam : AdamStep<false, EpsInsideSqrt> {
  HS_INLINE JukeboxAdam(const Hyper& h, i64 step) : AdamStep<false, EpsInsideSqrt>(h, step) {
    const double step_size = BiasCorrection ? corrected_lr(h, step) : h.lr;
    this->step_size = step_size;
    this->decay = step_size * h.weight_decay;
  }
};
