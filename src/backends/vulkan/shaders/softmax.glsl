// The steps of an online softmax in float32. All are precise, so that two shaders which take them
// in the same order get the same bits.

// A weighted sum of values and its mass, both relative to exp(top).
struct Softmax {
  Piece sum;
  float top, mass;
};

const Softmax kNoKeys = Softmax(kZeros, kLowestTop, 0);

float score_of(float dot, Query query, uint head, int key) {
  precise const float scaled = dot * p.scale;
  return adjust_score(scaled, query, head, key);
}

float mass_of(float score, float top) {
  precise const float below = score - top;
  return exp(below);
}

void raise_top(inout Softmax softmax, float top) {
  top = max(top, softmax.top);
  const float factor = mass_of(softmax.top, top);
  precise const Piece sum = softmax.sum * factor;
  precise const float mass = softmax.mass * factor;
  softmax = Softmax(sum, top, mass);
}

void add_value(inout Softmax softmax, Piece value, float mass) {
  precise const float total = softmax.mass + mass;
  softmax = Softmax(add_scaled(softmax.sum, value, mass), softmax.top, total);
}

void merge(inout Softmax softmax, Softmax other) {
  raise_top(softmax, other.top);
  const float factor = mass_of(other.top, softmax.top);
  precise const float mass = fma(other.mass, factor, softmax.mass);
  softmax = Softmax(add_scaled(softmax.sum, other.sum, factor), softmax.top, mass);
}

Piece normalized(Softmax softmax, uint head) {
  precise const Piece result = softmax.sum * normalizer(head, softmax.top, softmax.mass);
  return result;
}
