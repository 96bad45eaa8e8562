"""Every number that steers a decision, with what goes wrong without it.

None is a setting. Times are counted in the engine's own steps, leads or chunks wherever they can be, so
that one value suits every card.
`python -m bench.compare --fronts gate NAME=VALUE` shows what another value would score.
"""

# KV memory

FORECAST_DEVIATIONS = 1.6
"""The level planned for, above the mean. At the mean, long outputs are preempted every other time."""
AMPLE_FILL = 0.25
"""A pool that is expected to stay this empty gets no forecast, which costs more than all else together."""
LUCKY_DEVIATIONS = 2.0
"""The level, below the mean, by which a wait for memory is judged hopeless. Short of that, it may end."""
STRICT_HYBRID_FILL = 0.9
"""`strict` promises no preemption, and a hybrid cache's cost is a fit, which is no bound."""
HYBRID_SPARE = 0.3
"""In a hybrid cache a hit also needs the window at the prefix's end, which no running request holds. A full
pool evicts that, and every request then makes its own copy. So as much as is shared stays free, up to
this share."""
BATCH_FILL = 0.8
"""A running request cannot be paused, so `batch` leaves room for whoever comes next."""
FOREGROUND_S = 60.0
"""How long after other traffic its room and its service levels are protected. An offline job alone gets
the whole pool, and full steps."""

# Order

HANDICAP = 30.0
"""Seconds of rank for a second of engine time. In an overload, the cheap requests are the ones to serve."""
BIG_POOL_SHARE = 0.2
"""Room for more than this hardly ever comes by chance, so such a request has it made in the end."""
AGING_COSTS = 2.0
"""With no deadline, how long a request may be passed, in multiples of its own engine time."""
STARVATION_S = 30.0
"""A class that has started nothing for so long, or a prompt that has sent no chunk, goes ahead once."""
ROUND_STEPS = 64
"""Tenants take turns by this much engine time, so that within a turn the most urgent request can go first."""
LOOKAHEAD_REQUESTS = 8
"""How many a pass tries, so that one which does not fit holds up none that do."""
NEAR_TIE_STEPS = 2
"""First tokens this close are a tie, or a few cached blocks would draw every request to one engine."""

# Deadlines and refusals

CLIENT_TIMEOUT_SHARE = 0.9
"""A client must hear of its refusal, or get its first token, before it hangs up."""
SDK_TIMEOUT_S = 600.0
"""The default of OpenAI's and Anthropic's clients, and so the longest that a turn is held."""
UNSTREAMED_RISK = 0.2
"""The chance taken that an unstreamed output is too short to win back a late start."""
DEADLINE_MARGIN_CHUNKS = 0.25
"""A request started at its very last moment is late as often as not, and its work is then wasted."""
PROBE_GAP_S = 5.0
"""A refusal measures nothing, so this often a request that seems hopeless is let through."""
RETRY_JITTER = 0.5
"""The SDKs add no jitter to `Retry-After`, so a refused burst would come back as one."""

# Pacing

CHUNK_SHARE = 0.5
"""Of the tighter of `ttft_s` and `stall_s`: whoever waits out a chunk has the rest for itself."""
CHUNK_STEPS = 24
"""With neither of those set, how many decode steps a chunk may cost the running streams."""
PATIENT_CHUNKS = 0.5
"""A patient prompt goes in smaller chunks, as an urgent request that waits one out has little time left."""
MIN_CHUNK_LEADS = 4
"""Each chunk costs a lead, so however tight the service levels, it must be worth several."""
LOOKAHEAD_LEADS = 3.0
"""The next prefill is sent this long before the last one ends, or the engine would idle between them."""
BATCHED_SHARE = 0.25
"""Short prompts go together up to this much of a chunk, as a step prefills many for the price of one."""
LOOSE_CHUNKS = 6
"""The backlog allowed where nobody gains from a short one, so that an offline job fills every step."""
DECODE_SHARE_OF_TPOT = 0.9
"""Decoding may take this much of `tpot_s`. The rest is for the prefills in between."""

# Checking that the prefix cache does as believed

CHUNK_HIT_CREDIT = 0.1
"""What a chunk's hit takes off the count of misses, so that rare ones never add up."""
LARGEST_TIER_POOLS = 16
"""A tier that states no size is taken to hold this much until it misses. It also bounds the gate's memory."""
AUDIT_COOLDOWN_S = 300.0
"""How long chunks or leases stay off after missing, and how long one tenant's slow samples are doubted."""

# Following an engine

REFERENCE_STREAMS = 3
"""Steps are counted by the median of so many streams, so that one which stalls does not stop the count."""
OPENING_EVENTS = 4
"""A stream's first events come together, as its role and the like, and are no steps."""
SCRAPE_SKEW_STEPS = 6
"""A scrape may be this far ahead of the streams without any token having been missed."""
STALE_SCRAPE_S = 5.0
"""A busy engine's figures that stand still for longer are frozen, and must not lock traffic out."""
PLATEAU_STEPS = 8
"""For this long the same number must run while others wait, before that is taken for `max_num_seqs`."""
PLATEAU_USAGE = 0.8
"""In a fuller pool, they may be waiting for memory instead."""
STUCK_PREFILL_RATIO = 16
"""A prefill that takes so many times too long is held up by something else, and holds up no other."""
SHARING_PREFILLS = 8
"""So many prefills, sent together, may share a step and end together, with none of them being late."""

# Learning its speed

STRETCH_STEPS = 6
"""Streams are timed over at least this many steps, as their events arrive in bunches."""
LIGHT_STEP_TOKENS = 64
"""Less prefill than this in a step hides behind the reading of the weights, and says nothing of its speed."""
BUSY_STEP_TOKENS = 256
"""With more prefill than this in a step, its time says nothing of decoding."""
LEAST_INTERVAL_SHARE = 0.25
"""The least of an interval that either half is given, so that a wild guess at one cannot mute the other."""
TRUSTED_SAMPLES = 3
"""With fewer, a speed or a pause is a guess, and no ground for refusing or holding anyone."""
TELLING_TOKENS = 1000
"""Shorter prompts time little but the lead, and predict nothing of long ones."""
MEMORY_SAMPLES = 100
"""A fit forgets over this many samples, to follow an engine whose speed drifts."""
SETTLED_SAMPLES = 16
"""From this many on, a sample far from the fit is an outlier."""
OUTLIER_RATIO = 1.5
"""How far that is. An outlier counts as if it lay at this limit."""
OUTLIERS_IN_A_ROW = 4
"""So many on one side mean that the engine has changed, and the fit starts afresh."""
SAMPLE_VARIANCE = 0.02
"""Weighs the samples against the priors, which decide what prompts of one length leave open."""
TOKEN_GAP_MEMORY_STEPS = 1000
"""The time between tokens is averaged over a long output's worth of steps, and so over many prefills."""
FULL_CONTEXT_WEIGHT = 0.1
"""In a hybrid cache's fit, the weight of the one cost that the engine states: that of a full context."""

# Learning the traffic

MEMORY_REQUESTS = 200
"""Output lengths, sizes and pauses are forgotten over this many requests, to follow a shift."""
PARENT_WEIGHT = 16.0
"""A tenant or a prompt size is judged like the rest until it has about this many outputs of its own."""
USUAL_OUTPUT_TOKENS = 400
"""The median output that is assumed before any has been seen, and of requests that bypass the gate."""
OUTPUT_SIGMA = 1.3
"""The spread of its logarithm, wide enough for both chat and long reasoning."""

# Sessions

LEASE_FILL = 0.92
"""Sessions enter up to this share of the cache. The rest is for them to grow, and for stale blocks."""
LEASE_LIMIT = 0.98
"""Once they have grown past this share, one lease ends before the engine evicts another's history."""
PAUSE_MARGIN = 1.2
"""Room is kept for a little longer than the pauses seen, as the next may be a little longer."""
WAIT_REFILLS = 2.0
"""A client that states no timeout may have a short one. It waits for at most this many times as long as
the pool takes to prefill, by when a longer wait would save little more."""
ROTATION_SHARE = 0.25
"""When rebuilding contexts in rotation would take more of the engines' time, new sessions are refused."""
FIRST_TURN_WAIT_S = 150.0
"""No session is taken on behind more than this. Its later turns lengthen the line, and must be in time."""
LEAST_PATIENCE_SHARE = 0.1
"""A client that hangs up within this share of a turn's bound has a person who cancelled, and no timeout."""
REBUILD_STRETCH = 1.5
"""A rebuild shares the engine with the residents' turns, so it must begin that much sooner."""
TAKEOVER_REFILLS = 0.25
"""Sessions that a gate has yet to see get this share of a pool's prefill time to come back for their room."""
OVERLAP_FILL = 0.75
"""While the old gate is at work, sessions enter up to this share, and grow only to `LEASE_FILL`. A rebuild of
that gate's which evicts a resident starts a chain, as the resident's rebuild evicts the next."""
HANDOVER_SHARE = 0.75
"""Of a stopping gate's time, how long its held turns may go on waiting. The rest is for their answers."""
PROBE_GROWTH = 8
"""Each probe for a history reaches this many times as far. Fewer probes would waste more on a miss."""
QUICK_STEPS = 4
"""A history that is prefilled within so many steps evicts little and may be a person's, so it never waits."""
