// A device's sine is good only near 0, so whole turns are taken away first, in integers.
float within_a_turn(float angle) {
  const uint bits = floatBitsToUint(angle), exponent = bits >> 23;
  if (angle < 3) return angle;
  const uint64_t turns = uint64_t(bits & 0x7fffffu | 0x800000u) * 174992710548ul;  // 2^40 / 2 pi
  return float(int(uint(turns >> 158 - exponent))) * (6.283185307 / 4294967296.0);
}
