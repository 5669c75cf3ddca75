"""A vLLM plugin with plain PyTorch stand-ins for the C++ ops that its CPU worker needs and its PyPI wheel lacks.

For tests only: causal attention with no sliding window, and in 0.36 greedy sampling with no drafts.
"""

import functools

import torch
from torch.nn.functional import gelu, scaled_dot_product_attention

_OPS = {}


def op(name, arguments, returns="()"):
    """`arguments` are in PyTorch's schema language, but one with no type is a Tensor, and `!` marks one it writes."""
    words = arguments.split(", ")
    typed = [word if " " in word else f"Tensor{'!' * word.endswith('!')} {word.rstrip('!')}" for word in words]

    def define(function):
        def as_one_op(*args):
            torch.autograd._enable_record_function(False)  # A compiled kernel has no inner ops in the trace.
            try:
                return function(*args)
            finally:
                torch.autograd._enable_record_function(True)

        _OPS[f"{name}({', '.join(typed)}) -> {returns}"] = as_one_op
        return function

    return define


@functools.cache  # It is called more than once, and the ops last only as long as their library.
def register():
    library = torch.library.Library("_C", "FRAGMENT")
    for schema, function in _OPS.items():
        library.impl(library.define(schema), function, "CompositeExplicitAutograd")
    return library


@op("init_cpu_memory_env", "int[] nodes")
def _init_memory(nodes):
    pass


@op("gelu_new", "out!, x")
def _gelu(out, x):
    out.copy_(gelu(x, approximate="tanh"))


@op("compute_slot_mapping_kernel_impl", "starts, positions, table, slots!, int block")
def _map_slots(starts, positions, table, slots, block):
    starts = starts.long()
    count = int(starts[-1])
    rows = torch.repeat_interleave(torch.arange(len(starts) - 1), starts.diff())
    slots[:count] = table[rows, positions[:count] // block].long() * block + positions[:count] % block


@op(
    "get_scheduler_metadata",
    "int a, int b, int c, int d, e, ScalarType f, g, bool h, int i, str j, bool k, Tensor? l, str m",
    "Tensor",
)
def _schedule(*unused):
    return torch.empty(0)


@op("cpu_attn_reshape_and_cache", "key, value, keys!, values!, slots, str isa, float a, float b, str c")
def _cache(key, value, keys, values, slots, *unused):
    block, count = keys.shape[2], len(slots)
    keys[slots // block, :, slots % block] = key[:count]
    values[slots // block, :, slots % block] = value[:count]


@op(
    "cpu_attention_with_kv_cache",
    "query, keys, values, out!, starts, lengths, float scale, bool causal, Tensor? alibi, int window, table, "
    "float cap, metadata, Tensor? a, Tensor? b, float c, float d, str e",
)
def _attend(query, keys, values, out, starts, lengths, scale, causal, alibi, window, table, *unused):
    starts, block = starts.tolist(), keys.shape[2]
    for row, length in enumerate(lengths.tolist()):
        first, end, blocks = starts[row], starts[row + 1], table[row, : -(-length // block)].long()
        key, value = (cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length] for cache in (keys, values))
        new = end - first
        mask = torch.ones(new, length, dtype=torch.bool).tril(length - new) if new > 1 else None
        own = query[first:end].transpose(0, 1)[None]
        attended = scaled_dot_product_attention(own, key, value, mask, scale=scale, enable_gqa=True)
        out[first:end] = attended[0].transpose(0, 1)


# The rest are for 0.36's runner.


def _requests(index, starts):
    """Each request's place in the batch, its row in the runner's tables, and the range of its tokens in the batch."""
    starts = starts.tolist()
    return [(place, row, starts[place], starts[place + 1]) for place, row in enumerate(index.tolist())]


@op("gather_block_table_cpu", "table, out!, index, blocks, int padded")
def _gather(table, out, index, blocks, padded):
    out[: len(index)] = table[index]
    out[len(index) : padded] = 0


@op("compute_slot_mapping_cpu", "table, slots!, index, starts, positions, int block, bool on, int pad")
def _map_slots_by_request(table, slots, index, starts, positions, block, enabled, pad):
    slots.fill_(pad)
    for _, row, first, end in _requests(index, starts):
        if enabled and row >= 0:
            slots[first:end] = table[row, positions[first:end] // block].long() * block + positions[first:end] % block


@op("prepare_prefill_inputs_cpu", "ids!, following!, index, starts, tokens, lengths, computed")
def _prefill(ids, following, index, starts, tokens, lengths, computed):
    for _, row, first, end in _requests(index, starts):
        if (done := int(computed[row])) < lengths[row]:
            ids[first:end] = tokens[row, done : done + end - first]
            for ahead in range(len(following)):
                at = done + end - first + ahead
                following[ahead, row] = tokens[row, at] if at < lengths[row] else 0


@op("prepare_pos_seq_lens_cpu", "index, starts, computed, positions!, lengths!")
def _positions(index, starts, computed, positions, lengths):
    lengths.zero_()
    for place, row, first, end in _requests(index, starts):
        lengths[place] = computed[row] + end - first
        positions[first:end] = torch.arange(end - first) + computed[row]


@op("combine_sampled_and_draft_tokens_cpu", "ids!, index, last, starts, lengths, prompts, a, b, int c, int d", "Tensor")
def _combine(ids, index, last, starts, lengths, prompts, *unused):
    for place, row, _, end in _requests(index, starts):
        if lengths[place] > prompts[row]:
            ids[end - 1] = last[row].flatten()[0]
    return starts[1 : len(index) + 1].long() - 1


@op(
    "post_update_cpu",
    "index, computed!, last!, Tensor? counts, sampled, how_many, rejected, Tensor? starts, tokens!, total!",
)
def _update(index, computed, last, counts, sampled, how_many, rejected, starts, tokens, total):
    for place, row in enumerate(index.tolist()):
        if row < 0:
            continue
        if how_many[place] > 0:
            last[row] = tokens[row, total[row]] = sampled[place, 0]
            total[row] += 1
        computed[row] += (0 if starts is None else starts[place + 1] - starts[place]) - rejected[place]


@op("gumbel_sample_cpu", "logits, a, b, c, d, bool e, bool f, bool g", "Tensor")
def _sample(logits, *unused):
    return logits.argmax(-1)
