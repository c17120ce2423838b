vec4 times_sigmoid(vec4 x, vec4 of) { return x / (1 + exp(min(-of, 80))); }

// Abramowitz and Stegun's 7.1.26, within 1.5e-7.
vec4 normal_distribution(vec4 x) {
  const vec4 t = 1 / (1 + 0.3275911 * 0.70710678 * abs(x));
  const vec4 series =
      0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
  const vec4 tail = 0.5 * t * series * exp(-0.5 * x * x);
  return mix(1 - tail, tail, lessThan(x, vec4(0)));
}

// The built-in logarithm has only an absolute precision, which is too little near 1.
float softplus(float x) {
  const float y = exp(-abs(x)), z = y / (2 + y);
  float series = 0;
  UNROLLED for (int n = 13; n > 0; n -= 2) series = fma(series, z * z, 2.0 / n);
  return fma(series, z, max(x, 0));
}

vec4 activate(ActivationArguments activation, vec4 x, vec4 up) {
  const float limit = activation.limit;
  precise vec4 y = activation.kind == kClamp ? min(max(x, activation.alpha), limit) : x;
  if (activation.kind == kSilu) {
    y = times_sigmoid(x, x);
  } else if (activation.kind == kSigmoid) {
    y = times_sigmoid(vec4(1), x);
  } else if (activation.kind == kReluSquared) {
    y = max(x, 0) * x;
  } else if (activation.kind == kSigmoidOfRoot) {
    y = times_sigmoid(vec4(1), sign(x) * sqrt(abs(x)));
  } else if (activation.kind == kGeluTanh) {
    y = times_sigmoid(x, 1.5957691216 * (x + 0.044715 * x * x * x));
  } else if (activation.kind == kGeluErf) {
    y = x * normal_distribution(x);
  } else if (activation.kind == kSoftcap) {
    y = limit * exact_tanh(x / limit);
  } else if (activation.kind == kClampedSwiglu) {
    y = times_sigmoid(min(x, limit), activation.alpha * min(x, limit));
    up = clamp(up, -limit, limit) + 1;
  }
  y *= up;
  return y;
}
