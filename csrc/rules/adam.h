// The three Adams. They share their moments and differ in where eps, the bias correction and the decay enter.
#pragma once

struct AdamMoments {
  float beta1, beta2, rate1, rate2;

  HS_INLINE AdamMoments(double b1, double b2) : beta1(b1), beta2(b2), rate1(1 - b1), rate2(1 - b2) {}

  template <bool Amsgrad>
  HS_INLINE void advance(Real grad, Real* moments) const {
    moments[0] = beta1 * moments[0] + rate1 * grad;
    if constexpr (!kFactored) moments[1] = beta2 * moments[1] + rate2 * grad * grad;
    if constexpr (Amsgrad) moments[2] = max(moments[2], moments[1]);
  }
};

// delta = -decay weight - step_size m / (sqrt(v) + eps), which every Adam can be brought to.
template <bool Amsgrad, bool EpsInsideSqrt = false>
struct AdamStep {
  AdamMoments averages;
  float step_size, decay, eps, largest_step;

  template <class H>
  HS_INLINE AdamStep(const H& h, i64)
      : averages(h.beta1, h.beta2), decay(h.lr * h.weight_decay), eps(h.eps), largest_step(5 * h.lr) {}

  HS_INLINE Averaging averaging() const { return {averages.rate2, 0}; }

  HS_INLINE Real delta(Real weight, Real grad, Real* moments) const {
    averages.advance<Amsgrad>(grad, moments);
    if constexpr (kFactored) {
      const Real root = moments[1];
      const Real step =
          step_size * quotient(moments[0], EpsInsideSqrt ? sqrt(root * root + eps) : root + eps);
      // A lone gradient can be far above the means of its row and column. One that is not finite stays so.
      return -decay * weight - (at_most(at_least(step, -largest_step), largest_step) + step * 0.0f);
    } else {
      const Real second = moments[Amsgrad ? 2 : 1];
      return -decay * weight -
             step_size * quotient(moments[0], EpsInsideSqrt ? sqrt(second + eps) : sqrt(second) + eps);
    }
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
