"""The scheduler and page pool, with no model: a page slot stores the whole context that was computed into it."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from treadle_engine.pages import PagePool
from treadle_engine.plan import PAGE_TOKENS
from treadle_engine.scheduler import Scheduler, TokenSequence


class Bench:
    def __init__(self, pages=256, step_tokens=512, max_sequences=128, idle_limit=None):
        self.pool = PagePool(pages, idle_limit)
        self.scheduler = Scheduler(self.pool, step_tokens, max_sequences)
        self.memory = [[None] * PAGE_TOKENS for _ in range(pages)]
        self.arrivals = 0

    def add(self, tokens, **options):
        self.arrivals += 1
        sequence = TokenSequence(list(tokens), self.arrivals, **options)
        self.scheduler.add(sequence)
        return sequence

    def contexts(self, sequence, end):
        context, found = hash(sequence.scope), []
        for position in range(end):
            context = hash((context, str(sequence.media.get(position, sequence.tokens[position]))))
            found.append(context)
        return found

    def step(self):
        """Runs a step as a model would, checks all that it reads, and returns the tokens each sequence got."""
        batch, plan = self.scheduler.schedule()
        assert sum(len(chunk.tokens) for chunk in plan.chunks) <= self.scheduler.step_tokens
        assert len(batch) <= self.scheduler.max_sequences
        assert not {source for source, _ in plan.copies} & {target for _, target in plan.copies}
        for source, target in plan.copies:
            self.memory[target] = self.memory[source].copy()
        work = list(zip(batch, plan.chunks, strict=True))
        for sequence, chunk in work:
            end = chunk.start + len(chunk.tokens)
            assert chunk.tokens and chunk.tokens == sequence.tokens[chunk.start : end]
            for position, context in list(enumerate(self.contexts(sequence, end)))[chunk.start :]:
                page = chunk.pages[position // PAGE_TOKENS]
                assert self.pool.holders(page) == 1
                self.memory[page][position % PAGE_TOKENS] = context
        for sequence, chunk in work:
            end = chunk.start + len(chunk.tokens)
            assert [slot for page in chunk.pages for slot in self.memory[page]][:end] == self.contexts(sequence, end)
            self.scheduler.advance(sequence, len(chunk.tokens))
        return {sequence: len(chunk.tokens) for sequence, chunk in work}

    def drain(self):
        """Steps until every sequence is computed, removing each when it is. Returns the tokens computed."""
        before = self.scheduler.computed_tokens
        while self.scheduler.running or self.scheduler.waiting:
            counts = self.step()
            assert counts, "the scheduler is stuck"
            for sequence in counts:
                if sequence.computed == len(sequence.tokens):
                    self.scheduler.remove(sequence)
        return self.scheduler.computed_tokens - before

    def run(self, tokens, **options):
        sequence = self.add(tokens, **options)
        self.drain()
        return sequence.cached


class Machine(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(1, 14),
        step_tokens=st.sampled_from([1, 3, 16, 50, 200]),
        max_sequences=st.integers(1, 6),
        idle_limit=st.sampled_from([None, 0, 2]),
    )
    def build(self, **sizes):
        self.bench = Bench(**sizes)
        self.capacity = sizes["pages"] * PAGE_TOKENS
        self.history = [[]]

    @property
    def live(self):
        return self.bench.scheduler.running + self.bench.scheduler.waiting

    @rule(random=st.randoms(use_true_random=True), copies=st.integers(1, 3))
    def arrive(self, random, copies):
        earlier = random.choice(self.history)
        tokens = earlier[: random.randint(0, len(earlier) + 9)] + random.choices([0, 1], k=random.randint(1, 45))
        tokens = tokens[: self.capacity]
        for _ in range(copies):
            media = random.choice([{}, {}, {}, {3: -1, 20: -2}, {20: -3}])
            sequence = self.bench.add(tokens, scope=random.choice("aaab"), media=media)
            if random.random() < 0.1:
                sequence.logits_from = random.randrange(len(tokens))
            self.history.append(sequence.tokens)

    @precondition(lambda self: self.live)
    @rule(random=st.randoms(use_true_random=True), steps=st.integers(1, 20))
    def step(self, random, steps):
        for _ in range(steps):
            counts = self.bench.step()
            assert counts or not self.live
            for sequence in counts:
                assert sequence.cached <= sequence.logits_from
                if sequence.computed == len(sequence.tokens):
                    sequence.tokens += random.choices([0, 1], k=random.choice([1, 1, 1, 7, 20]))
                    if len(sequence.tokens) > self.capacity or random.random() < 0.1:
                        self.bench.scheduler.remove(sequence)

    @precondition(lambda self: self.live)
    @rule(pick=st.integers(0, 99))
    def cancel(self, pick):
        self.bench.scheduler.remove(self.live[pick % len(self.live)])

    @rule()
    def fail_a_step(self):
        for sequence in self.bench.scheduler.schedule()[0]:
            self.bench.scheduler.remove(sequence)

    @invariant()
    def pages_are_accounted_for(self):
        pool = self.bench.pool
        held = [page for sequence in self.live for page in sequence.pages]
        assert [pool.holders(page) for page in range(pool.touched)] == list(map(held.count, range(pool.touched)))
        assert pool.available == pool.size - len(set(held))

    def teardown(self):
        if hasattr(self, "bench"):
            self.bench.drain()
            assert self.bench.pool.available == self.bench.pool.size


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=120, stateful_step_count=30)


def test_the_prefix_cache_matches_to_the_token():
    bench = Bench()
    assert bench.run(range(40)) == 0
    assert bench.run([*range(21), 99, 99]) == 21  # inside a whole page
    assert bench.run([*range(37), 98, 98]) == 37  # inside a partial page
    assert bench.run(range(60)) == 40
    assert bench.run([*range(21), 99, 99, 99]) == 23  # the best of several branches
    assert bench.run(range(48)) == 47  # the last token is always computed, for its logits


def test_generated_tokens_are_cached():
    bench = Bench()
    sequence = bench.add(range(10))
    for token in range(10, 37):
        bench.step()
        sequence.tokens.append(token)
    bench.scheduler.remove(sequence)
    assert bench.run(range(50)) == 36


def test_scopes_and_media_keep_equal_tokens_apart():
    bench = Bench()
    bench.run(range(40), media={20: -1})
    assert bench.run(range(40), media={20: -1}, scope="other") == 0
    assert bench.run(range(40), media={20: -2}) == 20
    assert bench.run(range(40), media={20: -1}) == 39


def test_a_prefix_that_arrives_many_times_at_once_is_computed_once():
    bench = Bench(step_tokens=128)
    for own in range(8):
        bench.add([*range(300), *[1000 + own] * 5])
    assert bench.drain() == 300 + 8 * 5


def test_equal_short_prompts_are_computed_once():
    bench = Bench()
    for _ in range(20):
        bench.add(range(10))
    assert bench.drain() == 10 + 19


def test_a_long_prompt_fills_the_step_only_when_nobody_is_streaming():
    bench = Bench()
    long = bench.add(range(3000))
    assert bench.step() == {long: 512}
    short = bench.add([7] * 20)
    assert bench.step() == {long: 492, short: 20}
    short.tokens.append(7)
    assert bench.step() == {long: 128, short: 1}


def test_small_requests_do_not_starve_one_that_needs_the_whole_pool():
    bench = Bench(pages=4)
    first, large, late = bench.add([1] * 5), bench.add([2] * 60), bench.add([3] * 5)
    assert bench.step() == {first: 5}
    bench.scheduler.remove(first)
    assert bench.step() == {large: 60}
    assert late.cached is None


def test_the_youngest_is_preempted_and_resumes_from_the_cache():
    bench = Bench(pages=4)
    old, young = bench.add([1] * 32), bench.add([2] * 30)
    bench.step()
    old.tokens.append(1)
    young.tokens.append(2)
    assert bench.step() == {old: 1}
    bench.scheduler.remove(old)
    assert bench.step() == {young: 15}


def test_idle_pages_are_evicted_before_fresh_memory_is_touched():
    roomy, thrifty = Bench(), Bench(idle_limit=8)
    for bench in (roomy, thrifty):
        for token in range(30):
            bench.run([token] * 32)
    assert (roomy.pool.touched, thrifty.pool.touched) == (60, 10)
    assert (thrifty.run([29] * 32), thrifty.run([0] * 32)) == (31, 0)


def test_repeating_a_prompt_touches_no_more_memory():
    bench = Bench()
    for _ in range(20):
        bench.run(range(40))
    assert bench.pool.touched == 4
