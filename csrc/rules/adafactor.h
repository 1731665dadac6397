// Adafactor. Its last moment is the squared one. `adapt` completes the coefficients before the update.
#pragma once

template <bool Momentum, bool Scales>
struct Adafactor {
  float rate, floor, beta1, rate1, lr, weight_decay, clip_threshold, smallest_rms;
  float step_size = 0, decay = 0;

  template <class H>
  HS_INLINE Adafactor(const H& h, i64 step)
      : rate(1 / real_power(step, -h.decay_rate)),
        floor(h.eps1),
        beta1(0),
        rate1(1),
        lr(h.lr),
        weight_decay(h.weight_decay),
        clip_threshold(h.clip_threshold),
        smallest_rms(h.eps2) {
    if constexpr (Momentum) beta1 = h.beta1, rate1 = 1 - h.beta1;
    if (h.relative_step) {
      const double early = h.warmup_init ? 1e-6 * step : 1e-2, late = 1 / sqrt(double(step));
      lr = early < late ? early : late;
    }
  }

  HS_INLINE Averaging averaging() const { return {rate, floor}; }

  HS_INLINE Real direction(Real, Real grad, Real* moments) const {
    Real& second = moments[Momentum];
    if constexpr (!kFactored) second = (1 - rate) * second + rate * (grad * grad + floor);
    return quotient(grad, at_least(kFactored ? second : sqrt(second), 0x1p-120f));
  }

  HS_INLINE void adapt(double weight_rms, double direction_rms) {
    const double size = lr * (!Scales ? 1 : weight_rms > smallest_rms ? weight_rms : smallest_rms);
    step_size = rate1 * (direction_rms > clip_threshold ? size * clip_threshold / direction_rms : size);
    decay = size * weight_decay;
  }

  HS_INLINE Real delta(Real weight, Real grad, Real* moments) const {
    Real step = step_size * direction(weight, grad, moments);
    if constexpr (Momentum) step = moments[0] = beta1 * moments[0] + step;
    return -decay * weight - step;
  }

  // For an exponent of at least 0. Each further root of the base is worth one more bit of it.
  static HS_INLINE double real_power(double base, double exponent) {
    double result = power(base, i64(exponent)), rest = exponent - i64(exponent);
    HS_ROLLED
    for (int bit = 0; bit < 32; ++bit) {
      base = sqrt(base), rest *= 2;
      if (rest >= 1) result *= base, rest -= 1;
    }
    return result;
  }
};
