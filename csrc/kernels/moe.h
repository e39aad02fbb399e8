// Mixture of experts: route, group rows by expert so that each expert's weights are read once, multiply, combine.
#pragma once

struct Choice {
  Index expert, slot;  // slot: the row's place once rows are grouped by expert
  float weight;
};

Index argmax(const float* values, Index count) {
  Index best = 0;
  for (Index i = 1; i < count; i++) best = values[i] > values[best] ? i : best;
  return best;
}

// Sets the ranks of the experts outside the best `top_groups` groups to minus infinity.
void keep_best_groups(const Routing& routing, float* ranks, Index experts) {
  Scratch scratch;
  const Index size = experts / routing.groups;
  float* negated_scores = scratch.take<float>(routing.groups);
  for (Index g = 0; g < routing.groups; g++) {
    float first = -kInfinity, second = -kInfinity;
    for (Index e = g * size; e < (g + 1) * size; e++)
      second = std::max(second, std::min(first, ranks[e])), first = std::max(first, ranks[e]);
    negated_scores[g] = -(routing.sigmoid ? first + second : first);
  }
  for (Index dropped = routing.top_groups; dropped < routing.groups; dropped++) {
    const Index worst = argmax(negated_scores, routing.groups);
    negated_scores[worst] = -kInfinity;
    for (Index e = worst * size; e < (worst + 1) * size; e++) ranks[e] = -kInfinity;
  }
}

// Turns one row's `scores` [experts] from logits into scores in place, and fills `choices` [top_k].
void route(const Routing& routing, float* scores, Index experts, Choice* choices, Index top_k) {
  Scratch scratch;
  float* ranks = scratch.take<float>(experts);
  std::memcpy(ranks, scores, experts * sizeof(float));  // logits rank as scores do, and never round to a tie
  const float largest = scores[argmax(scores, experts)];
  for (Index e = 0; e < experts; e += kLanes) {
    const F32 logits = load(scores + e, experts - e);
    store(scores + e, routing.sigmoid ? activate<Activation::sigmoid>(logits) : exp(logits - largest), experts - e);
  }
  float total = 0, chosen_total = 1e-20f;
  for (Index e = 0; e < experts; e++) total += scores[e];
  const float normalizer = routing.sigmoid ? 1 : 1 / total;
  for (Index e = 0; e < experts && (routing.sigmoid || routing.bias); e++)
    ranks[e] = scores[e] * normalizer + (routing.bias ? routing.bias[e] : 0);
  if (routing.top_groups < routing.groups) keep_best_groups(routing, ranks, experts);
  for (Index k = 0; k < top_k; k++) {
    const Index best = argmax(ranks, experts);
    choices[k] = {best, 0, scores[best] * normalizer};
    chosen_total += choices[k].weight;
    ranks[best] = -kInfinity;
  }
  for (Choice* choice = choices; choice < choices + top_k; choice++)
    choice->weight *= (routing.scales ? routing.scales[choice->expert] : 1) / (routing.normalize ? chosen_total : 1);
}

// A counting sort. Fills each choice's slot, each slot's source row and each expert's range; returns their count.
Index group_by_expert(const Moe& op, Choice* choices, Index slots, Index* sources, RowRange* ranges) {
  Scratch scratch;
  Index* next = scratch.take<Index>(op.up.experts);
  std::memset(next, 0, op.up.experts * sizeof(Index));
  for (Index i = 0; i < slots; i++) next[choices[i].expert]++;
  Index range_count = 0;
  for (Index expert = 0, first = 0; expert < op.up.experts; expert++) {
    const Index rows = next[expert];
    if (rows) ranges[range_count++] = {expert, first, rows};
    if (op.counts) op.counts[expert] += rows;
    next[expert] = first;
    first += rows;
  }
  for (Index i = 0; i < slots; i++) sources[choices[i].slot = next[choices[i].expert]++] = i / op.top_k;
  return range_count;
}

void moe(const Moe& op, Index rows) {
  if (rows == 0) return;
  Scratch scratch;
  const Index experts = op.up.experts, slots = rows * op.top_k, width = op.down.outputs;
  float* logits = scratch.take<float>(rows * experts);
  Choice* choices = scratch.take<Choice>(slots);
  linear({logits, op.router_input, op.router, Activation::none, 1, false}, rows);
  for_rows(rows, experts * op.top_k,
           [&](Index r) { route(op.routing, logits + r * experts, experts, choices + r * op.top_k, op.top_k); });

  Index* sources = scratch.take<Index>(slots);
  RowRange* ranges = scratch.take<RowRange>(experts);
  const Index range_count = group_by_expert(op, choices, slots, sources, ranges);

  float* hidden = scratch.take<float>(slots * op.up.outputs);
  float* results = scratch.take<float>(slots * width);
  multiply({hidden, op.x, op.up, op.activation, 1, false}, ranges, range_count, sources, rows);
  multiply({results, hidden, op.down, Activation::none, op.scale, false}, ranges, range_count);

  for_rows(rows, width * op.top_k, [&](Index r) {
    for (Index c = 0; c < width; c += kLanes) {
      F32 total = load(op.out + r * width + c, width - c);
      for (const Choice* choice = choices + r * op.top_k; choice < choices + (r + 1) * op.top_k; choice++)
        total += choice->weight * load(results + choice->slot * width + c, width - c);
      store(op.out + r * width + c, total, width - c);
    }
  });
}
