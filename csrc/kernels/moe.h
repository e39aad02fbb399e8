// Mixture of experts: route, group rows by expert so that each expert's weights are read once, multiply, combine.
#pragma once

struct Choice {
  Index expert, slot;  // slot: the row's place once rows are grouped by expert
  float weight;
};

void route(float* logits, Index experts, Choice* choices, Index top_k) {
  float total = 0, largest = 0;
  for (Index k = 0; k < top_k; k++) {
    Index best = 0;
    for (Index e = 1; e < experts; e++) best = logits[e] > logits[best] ? e : best;
    if (k == 0) largest = logits[best];
    choices[k] = {best, 0, __builtin_expf(logits[best] - largest)};
    total += choices[k].weight;
    logits[best] = -kInfinity;
  }
  for (Index k = 0; k < top_k; k++) choices[k].weight /= total;
}

// A counting sort. Fills each choice's slot, each slot's source row and the runs; returns the number of runs.
Index group_by_expert(const Moe& op, Choice* choices, Index slots, Index* sources, Run* runs) {
  Scratch scratch;
  Index* next = scratch.take<Index>(op.up.experts);
  std::memset(next, 0, op.up.experts * sizeof(Index));
  for (Index i = 0; i < slots; i++) next[choices[i].expert]++;
  Index run_count = 0;
  for (Index expert = 0, first = 0; expert < op.up.experts; expert++) {
    const Index rows = next[expert];
    if (rows) runs[run_count++] = {expert, first, rows};
    next[expert] = first;
    first += rows;
  }
  for (Index i = 0; i < slots; i++) sources[choices[i].slot = next[choices[i].expert]++] = i / op.top_k;
  return run_count;
}

void moe(const Moe& op, Index rows) {
  if (rows == 0) return;
  Scratch scratch;
  const Index experts = op.up.experts, slots = rows * op.top_k, width = op.down.outputs;
  float* logits = scratch.take<float>(rows * experts);
  Choice* choices = scratch.take<Choice>(slots);
  linear({logits, op.x, op.router, Activation::none, 1, false}, rows);
  for_rows(rows, experts * op.top_k,
           [&](Index r) { route(logits + r * experts, experts, choices + r * op.top_k, op.top_k); });

  Index* sources = scratch.take<Index>(slots);
  Run* runs = scratch.take<Run>(experts);
  const Index run_count = group_by_expert(op, choices, slots, sources, runs);

  float* hidden = scratch.take<float>(slots * op.up.outputs);
  float* results = scratch.take<float>(slots * width);
  multiply({hidden, op.x, op.up, op.activation, 1, false}, runs, run_count, sources, rows);
  multiply({results, hidden, op.down, Activation::none, op.scale, false}, runs, run_count);

  for_rows(rows, width * op.top_k, [&](Index r) {
    for (Index c = 0; c < width; c += kLanes) {
      F32 total = load(op.out + r * width + c, width - c);
      for (const Choice* choice = choices + r * op.top_k; choice < choices + (r + 1) * op.top_k; choice++)
        total += choice->weight * load(results + choice->slot * width + c, width - c);
      store(op.out + r * width + c, total, width - c);
    }
  });
}
