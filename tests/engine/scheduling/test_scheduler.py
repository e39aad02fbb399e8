"""The scheduler and its cache, with no model: a page or a slot stores the whole context that was computed into it."""

from threading import Event

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from treadle_engine.scheduling.cache_manager import CacheManager
from treadle_engine.scheduling.pages import PagePool, SlotPool, pages_for
from treadle_engine.scheduling.plan import PAGE_TOKENS
from treadle_engine.scheduling.recurrent_state import RecurrentStateCache
from treadle_engine.scheduling.scheduler import Scheduler
from treadle_engine.scheduling.sequence import SequenceInputs, TokenSequence
from treadle_engine.scheduling.sliding_window import SlidingWindowCache


class Pages:
    def __init__(self, pool, window):
        self.pool, self.window = pool, window
        self.memory = [[None] * PAGE_TOKENS for _ in range(pool.size)]

    def copy(self, copies):
        assert not {source for source, _ in copies} & {target for _, target in copies}
        for source, target in copies:
            self.memory[target] = self.memory[source].copy()

    def write(self, table, start, contexts, sources):
        """`sources` are pages whose start another sequence has yet to copy; `check` shows that it stays intact."""
        for position in range(start, len(contexts)):
            page = table[position // PAGE_TOKENS]
            assert self.pool.holders(page) == 1 + sources.count(page)
            self.memory[page][position % PAGE_TOKENS] = contexts[position]

    def check(self, table, start, contexts):
        assert len(table) == pages_for(len(contexts))
        seen = slice(max(0, start - self.window + 1) if self.window else 0, len(contexts))
        assert [slot for page in table for slot in self.memory[page]][seen] == contexts[seen]


class Bench:
    def __init__(self, pages=256, step_tokens=512, max_sequences=128, idle_limit=None, window=0, slots=0, **more):
        self.pool = PagePool(pages, idle_limit)
        window_pages = more.pop("window_pages", 1) + pages_for(window + step_tokens)
        windows = SlidingWindowCache(PagePool(window_pages, idle_limit), window, step_tokens) if window else None
        self.cache = CacheManager(
            self.pool, windows, RecurrentStateCache(SlotPool(slots, idle_limit)) if slots else None, **more
        )
        self.scheduler = Scheduler(self.cache, step_tokens, max_sequences)
        self.full, self.windowed = Pages(self.pool, 0), windows and Pages(windows.pool, window)
        self.states = [None] * slots
        self.arrivals = self.computed = 0

    def add(self, tokens, priority=0, **inputs):
        self.arrivals += 1
        sequence = TokenSequence(list(tokens), SequenceInputs(**inputs), self.arrivals, priority)
        self.scheduler.add(sequence)
        return sequence

    def contexts(self, sequence, chunk):
        context, found = hash((sequence.inputs.scope, chunk.long)), []
        for position, token in enumerate([*sequence.tokens[: chunk.start], *chunk.tokens]):
            context = hash((context, str(sequence.inputs.media_hashes.get(position, token))))
            found.append(context)
        return found

    def forward(self):
        """Runs a step as a model would, and checks all that it reads."""
        batch, plan = self.scheduler.schedule()
        assert sum(len(chunk.tokens) for chunk in plan.chunks) <= self.scheduler.step_tokens
        assert len(batch) <= self.scheduler.max_sequences
        self.full.copy(plan.copies)
        if self.windowed:
            self.windowed.copy(plan.window_copies)
        for source, target in plan.state_copies:
            self.states[target] = self.states[source]
        work = [(each, chunk, self.contexts(each, chunk)) for each, chunk in zip(batch, plan.chunks, strict=True)]
        running = self.scheduler.running
        for sequence, chunk, contexts in work:
            self.check_chunk(sequence, chunk, len(contexts))
            self.full.write(chunk.pages, chunk.start, contexts, [each.copy_source for each in running])
            if self.windowed:
                sources = [each.window_copy_source for each in running]
                self.windowed.write(chunk.window_pages, chunk.start, contexts, sources)
            if self.states:
                assert self.cache.states.pool.holders(chunk.slot) == 1
                assert chunk.start == 0 or self.states[chunk.slot] == contexts[chunk.start - 1]
                self.states[chunk.slot] = contexts[-1]
        for _, chunk, contexts in work:
            self.full.check(chunk.pages, chunk.start, contexts)
            if self.windowed:
                self.windowed.check(chunk.window_pages, chunk.start, contexts)
        return dict(zip(batch, plan.chunks, strict=True))

    def check_chunk(self, sequence, chunk, end):
        known, inputs = sequence.tokens[chunk.start : end], sequence.inputs
        assert chunk.tokens and chunk.tokens[: len(known)] == known
        assert chunk.long == (max(end, len(sequence.tokens)) > self.cache.short_context)
        assert not any(chunk.start <= position < end for positions in inputs.unencoded for position in positions)
        assert list(chunk.spans) == [span for span in inputs.spans if span[0] < end and span[1] > chunk.start]
        assert all(chunk.start <= first and last <= end for first, last in chunk.spans)

    def step(self, right=lambda guesses: 0):
        """Returns the tokens that each sequence got. `right` says how many of a sequence's guesses are kept."""
        chunks = self.forward()
        for sequence, chunk in chunks.items():
            guesses = chunk.tokens[len(sequence.tokens) - chunk.start :]
            kept = right(guesses) if guesses else 0
            sequence.tokens += guesses[:kept]
            self.cache.advance(sequence, len(chunk.tokens) - len(guesses) + kept)
            self.computed += len(chunk.tokens)
        return {sequence: len(chunk.tokens) for sequence, chunk in chunks.items()}

    def drain(self):
        """Steps until every sequence is computed, removing each when it is. Returns the tokens computed."""
        before = self.computed
        while self.scheduler.running or self.scheduler.waiting:
            counts = self.step()
            assert counts, "the scheduler is stuck"
            for sequence in counts:
                if sequence.computed == len(sequence.tokens):
                    self.scheduler.remove(sequence)
        return self.computed - before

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
        window=st.sampled_from([0, 0, 2, 17, 40]),
        window_pages=st.sampled_from([1, 4, 20]),
        slots=st.sampled_from([0, 0, 2, 3, 12]),
        short_context=st.sampled_from([0, 0, 0, 40]),
    )
    def build(self, **sizes):
        self.bench = Bench(**sizes)
        self.capacity = sizes["pages"] * PAGE_TOKENS
        self.history, self.events = [[]], [Event()]

    @property
    def live(self):
        return self.bench.scheduler.running + self.bench.scheduler.waiting

    @rule(random=st.randoms(use_true_random=True), copies=st.integers(1, 3))
    def arrive(self, random, copies):
        earlier = random.choice(self.history)
        tokens = earlier[: random.randint(0, len(earlier) + 9)] + random.choices([0, 1], k=random.randint(1, 45))
        tokens = tokens[: self.capacity]
        for _ in range(copies):
            first, size = random.choice([(3, 1), (10, 16), (20, 3)])
            positions = range(first, first + min(size, self.bench.scheduler.step_tokens))
            inputs = {"scope": random.choice("aaab"), "cache_until": random.choice([None, *self.events[-2:]])}
            if positions.stop <= len(tokens) and random.random() < 0.4:
                inputs["media_hashes"] = dict.fromkeys(positions, random.choice([-1, -2]))
                inputs["spans"] = [(first, positions.stop)]
                inputs["unencoded"] = random.choice([[], [positions]])
            sequence = self.bench.add(tokens, random.choice([0, 0, 0, -1, 1]), **inputs)
            if random.random() < 0.1:
                sequence.logits_from = random.randrange(len(tokens))
            self.history.append(sequence.tokens)

    @rule(length=st.integers(1, 40), width=st.integers(2, 9), priority=st.sampled_from([0, 0, 1]))
    def arrive_with_many_choices(self, length, width, priority):
        self.bench.arrivals += 1
        for _ in range(width):
            tokens = [1] * min(length, self.capacity)
            self.bench.scheduler.add(TokenSequence(tokens, SequenceInputs(), self.bench.arrivals, priority, width))

    @precondition(lambda self: self.live)
    @rule(random=st.randoms(use_true_random=True), steps=st.integers(1, 20))
    def step(self, random, steps):
        for _ in range(steps):
            known = {sequence: len(sequence.tokens) for sequence in self.live}
            counts = self.bench.step(lambda guesses: random.choice([len(guesses), random.randrange(len(guesses))]))
            assert counts or not self.live or self.bench.scheduler.blocked
            for sequence in counts:
                assert sequence.cached <= sequence.logits_from
                if sequence.computed >= known[sequence] or sequence.uncommitted:
                    sequence.tokens += random.choices([0, 1], k=random.choice([1, 1, 1, 7, 20]))
                    if len(sequence.tokens) > self.capacity or random.random() < 0.1:
                        self.bench.scheduler.remove(sequence)
                    elif random.random() < 0.3:
                        sequence.draft_tokens = random.choices([0, 1], k=random.randint(1, 18))

    @rule()
    def expire(self):
        self.events[-1].set()
        self.events.append(Event())

    @rule()
    def encode(self):
        for sequence in self.live:
            sequence.inputs.unencoded = []

    @precondition(lambda self: self.live)
    @rule(pick=st.integers(0, 99))
    def cancel(self, pick):
        self.bench.scheduler.remove(self.live[pick % len(self.live)])

    @rule(after_the_pass=st.booleans())
    def fail_a_step(self, after_the_pass):
        for sequence in self.bench.forward() if after_the_pass else self.bench.scheduler.schedule()[0]:
            self.bench.scheduler.remove(sequence)

    @invariant()
    def all_that_is_held_is_accounted_for(self):
        cache, running = self.bench.cache, self.bench.scheduler.running
        holdings = [(cache.pool, [[*each.pages, each.copy_source] for each in self.live])]
        if cache.windows:
            lists = [[*each.window_pages[each.window_first :], each.window_copy_source] for each in self.live]
            holdings.append((cache.windows.pool, lists))
        if cache.states:
            holdings.append((cache.states.pool, [[each.slot, each.snapshot_slot] for each in running]))
        for pool, lists in holdings:
            held = [page for pages in lists for page in pages if page is not None]
            assert [pool.holders(page) for page in range(pool.touched)] == list(map(held.count, range(pool.touched)))
            assert pool.available == pool.size - len(set(held))

    def teardown(self):
        if hasattr(self, "bench"):
            self.encode()
            for sequence in self.live:
                sequence.draft_tokens = ()
            self.bench.drain()
            self.all_that_is_held_is_accounted_for()


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=200, stateful_step_count=30)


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
    bench.run(range(40), media_hashes={20: -1})
    assert bench.run(range(40), media_hashes={20: -1}, scope="other") == 0
    assert bench.run(range(40), media_hashes={20: -2}) == 20
    assert bench.run(range(40), media_hashes={20: -1}) == 39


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
    assert bench.step() == {long: 128, short: 20}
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


def test_expired_pages_are_reused_and_shared_ones_are_kept():
    bench, instructions = Bench(idle_limit=100), [1] * 32
    bench.run([2] * 32)
    slow = Event()
    bench.run([*instructions, *[3] * 32], cache_until=slow)
    for token in range(10, 40):
        event = Event()
        assert bench.run([*instructions, *[token] * 32], cache_until=event) == 32
        assert bench.run([*instructions, *[token] * 32, 5], cache_until=event) == 64
        event.set()
    assert bench.pool.touched == 9
    bench.run([4] * 160)
    assert bench.run([2] * 32) == 31
    assert bench.run([*instructions, *[3] * 32, 5], cache_until=slow) == 64
    assert bench.run([*instructions, *[39] * 32]) == 32


def test_a_pool_with_no_idle_limit_keeps_expired_pages_until_it_is_full():
    bench, event = Bench(pages=8), Event()
    bench.run([1] * 32)
    bench.run([2] * 32, cache_until=event)
    event.set()
    bench.run([3] * 32)
    assert bench.pool.touched == 6
    bench.run([4] * 64)
    assert (bench.run([1] * 16), bench.run([2] * 16)) == (15, 0)


def test_repeating_a_prompt_touches_no_more_memory():
    bench = Bench()
    for _ in range(20):
        bench.run(range(40))
    assert bench.pool.touched == 4


def test_priority_orders_the_queue_and_displaces_the_least_urgent():
    bench = Bench(max_sequences=2)
    idle, usual = bench.add([1] * 20, priority=5), bench.add([2] * 20)
    assert list(bench.step()) == [usual, idle]
    later, urgent = bench.add([3] * 20), bench.add([4] * 20, priority=-1)
    usual.tokens.append(2)
    idle.tokens.append(1)
    assert list(bench.step()) == [urgent, usual]
    assert bench.scheduler.waiting == [later, idle]


def test_an_urgent_prompt_takes_the_pages_and_the_step_of_a_long_one():
    bench = Bench(pages=200)
    bench.add([1] * 3000)
    bench.step()
    urgent = bench.add([2] * 600, priority=-1)
    assert bench.step() == {urgent: 512}


def test_a_sequence_waits_at_its_media_and_holds_nobody_up():
    bench = Bench()
    seeing = bench.add(range(100), media_hashes={60: -1}, unencoded=[[60]])
    reading = bench.add([*range(50), 7, 7])
    assert bench.step() == {seeing: 60} and bench.scheduler.blocked
    assert bench.step() == {reading: 2}
    seeing.inputs.unencoded = []
    assert bench.step() == {seeing: 40} and not bench.scheduler.blocked


def test_a_span_is_cut_by_neither_a_step_nor_the_prefix_cache():
    bench = Bench(step_tokens=40)
    first, second = (bench.add([token] * 50, spans=[(10, 50)]) for token in (1, 2))
    assert [bench.step(), bench.step()] == [{first: 10, second: 10}, {first: 40}]
    bench.scheduler.remove(first)
    assert bench.run([1] * 50, spans=[(10, 50)]) == 10


def test_windowed_layers_hold_only_what_is_in_sight():
    bench = Bench(step_tokens=32, window=32)
    assert bench.cache.windows.pool.size == 5
    assert bench.run(range(1000)) == 0
    assert bench.run(range(1010)) == 1000
    assert bench.run([*range(500), 7]) == 0  # what was in sight there is gone


def test_pages_that_go_out_of_sight_stay_cached_while_there_is_room():
    bench = Bench(step_tokens=32, window=32, window_pages=100)
    bench.run(range(1000))
    assert bench.run([*range(500), 7]) == 500


def test_a_recurrent_model_resumes_where_a_turn_ended_or_its_prompt_nearly_did():
    bench = Bench(slots=8)
    bench.run(range(100))
    assert bench.run(range(120)) == 100
    assert bench.run([*range(97), 7, 7]) == 92


def test_a_recurrent_model_learns_where_prompts_part():
    bench = Bench(slots=32)
    for own in range(6):
        bench.add([*range(300), *[1000 + own] * 50])
    assert bench.drain() == 2 * 300 + 6 * 50


def test_a_recurrent_sequence_goes_back_to_its_snapshot_after_a_wrong_guess():
    bench = Bench(slots=2)
    sequence = bench.add(range(10))
    bench.step()
    sequence.tokens.append(10)
    sequence.draft_tokens = [11, 12, 99]
    bench.step(right=lambda guesses: 2)
    sequence.tokens.append(13)
    assert bench.step() == {sequence: 4}


def test_a_sequence_that_outgrows_the_short_context_starts_again():
    bench = Bench(short_context=40)
    sequence = bench.add(range(40))
    bench.step()
    sequence.tokens.append(40)
    assert bench.step() == {sequence: 41}
