// Random inputs, and the comparison that counts a check as passed or failed.
#pragma once

std::mt19937 generator;
int passed = 0, failed = 0;

int between(int low, int high) { return low + generator() % (high - low + 1); }

// Multiples of 1/64 up to 1, which every float format holds exactly.
Floats randoms(Index count) {
  Floats values(count);
  for (float& value : values) value = between(-64, 64) / 64.0f;
  return values;
}

void expect(const char* op, const Floats& got, const Floats& wanted, double tolerance) {
  double error = 0, size = 1e-12;
  for (size_t i = 0; i < got.size(); i++) error += std::pow(got[i] - wanted[i], 2), size += std::pow(wanted[i], 2);
  if (std::sqrt(error / size) <= tolerance) return void(passed++);
  failed++;
  std::printf("  %s is off by %g over %zu values\n", op, std::sqrt(error / size), got.size());
}

void put_float(uint8_t* to, float value, Number number) {
  uint32_t bits;
  std::memcpy(&bits, &value, 4);
  const uint16_t half = value == 0 ? 0 : (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - (112 << 10));
  const uint16_t narrow = number == Number::float16 ? half : bits >> 16;
  number == Number::float32 ? std::memcpy(to, &bits, 4) : std::memcpy(to, &narrow, 2);
}

Index bytes_of(Number number) { return number == Number::float32 ? 4 : number == Number::float16 ? 2 : 1; }

double cache_tolerance(Number number) {
  if (number == Number::fp8_e5m2) return 0.16;
  return number == Number::fp8 ? 0.08 : number == Number::int8 ? 0.02 : number == Number::float16 ? 2e-3 : 1e-5;
}

double silu(double x) { return x / (1 + std::exp(-x)); }
