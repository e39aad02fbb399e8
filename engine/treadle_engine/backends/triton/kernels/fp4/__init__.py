"""Products of FP4 weights and FP4 inputs. Only platforms with `fp4` launch these, so they may use all of Triton."""
