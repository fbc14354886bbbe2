"""Random calls, and the bits that plain torch expects of them."""

import dataclasses
import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mylib import _weights
from mylib._communicator import Communicator
from mylib._native import public

_FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
_INTEGERS = [torch.int32, torch.int64]
_CODECS = ["bf16", "fp8", "int8", "int6", "int4", "fp16"]
_WEIGHT_FORMATS = ["dense", "fp8", "int4"]
# Of float32, more than one kernel takes.
_LONGEST = 5_000_000
_USUAL_LONGEST = 2**18


@dataclasses.dataclass(frozen=True)
class Case:
    label: str
    call: Callable[[], Tensor]
    """Returns the result as flat bytes, as `expected` is."""
    expected: Tensor
    calls: int = 1
    capturable: bool = True
    most_bytes: int | None = None
    """What no rank's result exceeds, if their sizes differ."""

    @property
    def shared_bytes(self) -> int:
        """The same on all ranks, so that they can choose by it."""
        return len(self.expected) if self.most_bytes is None else self.most_bytes


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_bytes_of(tensor) for tensor in tensors])


class Capturer:
    """Its graphs share a memory pool, since torch 2.11 never frees 50 KiB of each on the host."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        # A pool ends with its last graph.
        self._first: torch.cuda.CUDAGraph | None = None

    def captured(self, cases: Sequence[Case]) -> Case:
        """One replay of them all."""
        graph = torch.cuda.CUDAGraph()
        self._first = self._first or graph
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool)
            results = [case.call() for case in cases]
            joined = torch.cat(results)
            # So that no replay passes with the results of the one before.
            for result in results:
                result.zero_()
            graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return joined.clone()

        label = "a graph of " + "; ".join(case.label for case in cases)
        expected = torch.cat([case.expected for case in cases])
        most = sum(case.shared_bytes for case in cases)
        return Case(label, replay, expected, len(cases), capturable=False, most_bytes=most)


class Maker:
    """With one seed, all ranks make the same cases, and each knows the others' inputs."""

    def __init__(self, seed: int, lender: Communicator) -> None:
        self._rank, self._ranks = lender.rank, range(lender.world_size)
        self._shared = random.Random(seed)
        self._own = random.Random(f"{seed} {lender.rank}")
        generator = torch.Generator().manual_seed(seed % 2**63)
        self._noise = torch.randn(2 * _LONGEST, generator=generator).to(lender.device)
        self._lent = lender.empty(8 * _USUAL_LONGEST, torch.uint8)

    def any_case(self, name: str) -> Case:
        kinds = [
            self.allreduce,
            self._embedding,
            self._bags,
            self._sparse,
            self._norm,
            self._linear,
            self._linear_norm,
            self._parts,
            self._experts,
            self._quantized_norm,
            self._batches,
        ]
        return self._shared.choices(kinds, [20, 4, 3, 1, 4, 2, 2, 6, 3, 2, 3])[0](name)

    def allreduce(self, name: str, in_nccl: bool = False) -> Case:
        """NCCL's own allreduce is exact only for integers."""
        pick = self._shared.choice
        dtype = pick(_INTEGERS if in_nccl else 2 * _FLOATS + _INTEGERS)
        count = self._size(_USUAL_LONGEST)
        if self._shared.random() < 0.02:
            count = self._shared.randint(_USUAL_LONGEST, _LONGEST)
        op = pick(["sum", "sum", "max", "min"] + ["avg"] * dtype.is_floating_point)
        coded = dtype.is_floating_point and op in ("sum", "avg") and self._shared.random() < 0.4
        options = {
            "op": op,
            "codec": pick(_CODECS) if coded else pick(["none", "none", "lossless"]),
            "algorithm": "nccl" if in_nccl else pick(["auto", "auto", "one_shot", "two_shot"]),
            "group_name": name,
        }
        inputs = [self._values(count, dtype) for _ in self._ranks]
        bias = self._values(count, dtype) if self._shared.random() < 0.2 else None
        expected = _reduced(inputs, bias, op, options["codec"])
        call = self._caller(inputs[self._rank], bias, options)
        return Case(f"allreduce of {count} {dtype} {options}", call, _bytes_of(expected))

    def _caller(
        self, values: Tensor, bias: Tensor | None, options: dict[str, str]
    ) -> Callable[[], Tensor]:
        """Ranks differ in where their input is, and in what they do to it."""
        count = len(values)
        room = values.new_empty(2 * count + 1)
        places = [room[:count], room[:count], room[1 : count + 1], room[1::2]]
        if values.nbytes <= len(self._lent):
            places.append(self._lent.view(values.dtype)[:count])
        place = self._own.choice(places)

        def plainly() -> Tensor:
            return _bytes_of(public.car_allreduce(values, bias, **options))

        def overwritten() -> Tensor:
            result = public.car_allreduce(place.copy_(values), bias, **options)
            place.fill_(-1)
            return _bytes_of(result)

        def in_place() -> Tensor:
            public.car_allreduce_(place.copy_(values), bias, **options)
            return _bytes_of(place.clone(memory_format=torch.contiguous_format))

        return self._own.choice([plainly, plainly, overwritten, in_place])

    def _parts(self, name: str) -> Case:
        """A reduce-scatter, an allgather or an all-to-all."""
        dtype, count = self._shared.choice(_FLOATS + _INTEGERS), len(self._ranks)
        rows = self._size(16)
        sizes = [self._size(_USUAL_LONGEST // rows // count + 1) for _ in self._ranks]
        splits = self._shared.choice([sizes, None])
        sizes = splits or sizes[:1] * count
        inputs = [self._values(rows * sum(sizes), dtype).view(rows, -1) for _ in self._ranks]
        ours = [whole.split(sizes, 1)[self._rank] for whole in inputs]
        along = {"dim": 1, "splits": splits}
        gathered = inputs[0].split(sizes, 1)[self._rank], count
        swapped = inputs[self._rank].T, splits and [sizes[self._rank]] * count, splits
        choices: list[tuple[str, tuple[Any, ...], dict[str, Any], Tensor]] = [
            (
                "reducescatter",
                (inputs[self._rank], count),
                along,
                _reduced(ours, None, "sum", "none"),
            ),
            ("allgather", gathered, along, inputs[0]),
            ("alltoall", swapped, {}, torch.cat(ours, 1).T),
        ]
        kind, arguments, options, expected = self._shared.choice(choices)

        def call() -> Tensor:
            return _bytes_of(getattr(public, f"car_{kind}")(*arguments, **options, group_name=name))

        label = f"{kind} of {rows} x {sizes} {dtype} in {name!r}"
        dense = expected.new_empty(expected.shape).copy_(expected)
        return Case(label, call, _bytes_of(dense), most_bytes=count * inputs[0].nbytes)

    def _norm(self, name: str) -> Case:
        """The residual leaves each row with one magnitude, a power of two, so its norm is exact."""
        dtype, width = self._shared.choice(_FLOATS), 2 ** self._shared.randrange(15)
        own, residual, signs, sums = self._rows_of_one_magnitude(width, dtype)
        weight = self._values(width, dtype)
        arguments = own, residual, weight, 0.0

        def call() -> Tensor:
            return _joined(public.car_allreduce_rmsnorm(*arguments, group_name=name))

        label = f"norm of {len(own)} x {width} {dtype} in {name!r}"
        return Case(label, call, _joined([signs * (weight + 0.0), sums]))

    def _experts(self, name: str) -> Case:
        """The routing is written just before the call. The norm is exact, as in `_norm`."""
        pick = self._shared.choice
        dtype, width = pick(2 * _FLOATS[:2] + _FLOATS), 2 ** self._shared.randrange(2, 14)
        tokens, has_norm = self._size(_USUAL_LONGEST // 4 // width), pick([False, True, True])
        choices = min(pick([1, 2, 8, 10]), max(256 // len(self._ranks), 1))
        # Each rank has its own table of zeros and ones, so that all sums are exact.
        tables = [self._whole(16 * width, 2).view(16, width) for _ in self._ranks]
        rows = [self._whole(tokens * choices, 17).view(tokens, choices) - 1 for _ in self._ranks]
        terms = [
            t[chosen] * (chosen >= 0)[..., None] for t, chosen in zip(tables, rows, strict=True)
        ]
        total = torch.cat(terms, 1).sum(1)
        signs = 2 * self._whole(tokens * width, 2).view(tokens, width) - 1
        gains, residual = self._values(width, dtype), (4 * signs - total).to(dtype)
        table, own = tables[self._rank].to(dtype), rows[self._rank].to(self._own.choice(_INTEGERS))
        weights = torch.ones_like(own, dtype=torch.float32)

        def call() -> Tensor:
            experts = table, own + 0, weights, None
            if not has_norm:
                return _bytes_of(public.car_moe_allreduce(*experts, group_name=name))
            norm = residual, gains, 0.0
            return _joined(public.car_moe_allreduce_rmsnorm(*experts, *norm, group_name=name))

        label = f"{choices} experts for {tokens} x {width} {dtype} in {name!r}"
        normed = [signs * (gains + 0.0), (4 * signs).to(dtype)]
        return Case(label, call, _joined(normed if has_norm else [total.to(dtype)]))

    def _quantized_norm(self, name: str) -> Case:
        """Its norm is 448 times a sign and a power of two, which the block's scale takes up."""
        dtype, width = self._shared.choice(_FLOATS), 2 ** self._shared.randrange(7, 15)
        format, block = self._shared.choice([("mxfp8", 32), ("fp8_ue8m0", 128)])
        own, residual, signs, sums = self._rows_of_one_magnitude(width, dtype)
        powers = self._whole(width // block, 7)
        gains = (448 << powers).repeat_interleave(block).to(dtype)

        def call() -> Tensor:
            results = public.car_allreduce_rmsnorm_quant(
                own, residual, gains, 0.0, format=format, group_name=name
            )
            return _joined(results[:3])

        codes = (448 * signs).float().to(torch.float8_e4m3fn)
        scales = (127 + powers).to(torch.uint8).repeat(len(own))
        label = f"{format} norm of {len(own)} x {width} {dtype} in {name!r}"
        return Case(label, call, _joined([codes, scales, sums]))

    def _rows_of_one_magnitude(self, width: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """Returns this rank's input, the residual, and the signs and values of the sums."""
        rows = self._size(4 * _USUAL_LONGEST // width)
        below = max(128 // len(self._ranks), 2)
        inputs = [self._whole(rows * width, below).view(rows, width) for _ in self._ranks]
        signs = 2 * self._whole(rows * width, 2).view(rows, width) - 1
        sums = signs << self._whole(rows, 7)[:, None]
        return inputs[self._rank].to(dtype), (sums - sum(inputs)).to(dtype), signs, sums.to(dtype)

    def _linear(self, name: str) -> Case:
        """Of few shapes, since cuBLASLt keeps memory for each new one."""
        pick = self._shared.choice
        dtype, rows, width = pick(_FLOATS), pick([1, 40]), pick([33, 4096])
        pairs = [
            [self._whole(count * 16, 16).view(count, 16) for count in (rows, width)]
            for _ in self._ranks
        ]
        products = [(x[:, None] * weight).sum(2).to(dtype) for x, weight in pairs]
        arguments = [matrix.to(dtype) for matrix in pairs[self._rank]]

        def call() -> Tensor:
            return _bytes_of(public.car_linear(*arguments, group_name=name))

        label = f"linear to {rows} x {width} {dtype} in {name!r}"
        return Case(label, call, _bytes_of(_reduced(products, None, "sum", "none")))

    def _linear_norm(self, name: str) -> Case:
        """The residual makes its norm exact, as in `_norm`."""
        pick = self._shared.choice
        format, rows, width = pick(_WEIGHT_FORMATS), pick([1, 8, 32, 40]), pick([32, 1024, 4096])
        is_constant = pick([False, True])
        # Each row of an input picks one column of the weight.
        columns = [self._whole(rows, 128) for _ in self._ranks]
        below = min(max(128 // len(self._ranks), 2), 16)
        codes = [self._whole(width * 128, below).view(width, 128) for _ in self._ranks]
        total = sum(weight[:, picked].T for weight, picked in zip(codes, columns, strict=True))
        signs = 2 * self._whole(rows * width, 2).view(rows, width) - 1
        gains = self._values(width, torch.bfloat16)
        own = codes[self._rank]
        if format == "int4":
            packed = _weights.pack_nibbles(own.to(torch.uint8))
            scale = gains.new_tensor([1, 0]).repeat(width, 1, 1)
        elif format == "fp8":
            packed, scale = own.to(torch.float8_e4m3fn), gains.new_ones(1, dtype=torch.float32)
        else:
            packed, scale = own.to(gains), None
        if is_constant and gains.is_cuda:
            torch.cuda.synchronize()
        input = torch.nn.functional.one_hot(columns[self._rank].long(), 128).to(gains)
        arguments = input, packed, (4 * signs - total).to(gains), gains, 0.0, None, scale

        def call() -> Tensor:
            options = {"weight_format": format, "constant_weight": is_constant, "group_name": name}
            return _joined(public.car_linear_rmsnorm(*arguments, **options))

        label = f"{format} linear and norm to {rows} x {width} in {name!r}"
        return Case(label, call, _joined([signs * (gains + 0.0), (4 * signs).to(gains)]))

    def _embedding(self, name: str) -> Case:
        values, shard, begin, options = self._table(self._size(2048))
        indices = self._whole(self._size(300), len(values))

        def call() -> Tensor:
            return _bytes_of(
                public.car_embedding(shard, indices, begin, len(values), **options, group_name=name)
            )

        label = f"embedding of {len(indices)} x {values.shape[1]} {shard.dtype} in {name!r}"
        return Case(label, call, _bytes_of(values[indices]))

    def _bags(self, name: str) -> Case:
        values, shard, begin, options = self._table(self._size(512))
        sizes = self._whole(self._size(300), 9)
        indices, starts = self._whole(int(sizes.sum()), len(values)), sizes.cumsum(0) - sizes
        options |= {"mode": self._shared.choice(["sum", "mean"]), "group_name": name}
        wide = torch.promote_types(values.dtype, torch.float32)
        sums = values.new_zeros(len(sizes), values.shape[1], dtype=wide)
        sums.index_add_(0, torch.repeat_interleave(sizes), values[indices].to(wide))
        if options["mode"] == "mean":
            sums /= sizes.clamp(min=1)[:, None]

        def call() -> Tensor:
            return _bytes_of(
                public.car_embedding_bag(shard, indices, starts, begin, len(values), **options)
            )

        label = f"bags of {list(sums.shape)} {shard.dtype} {options}"
        return Case(label, call, _bytes_of(sums.to(values.dtype)))

    def _sparse(self, name: str) -> Case:
        rows, width = self._size(10**6), self._size(128)
        indices = [self._whole(self._size(1000), rows) for _ in self._ranks]
        values = [self._whole(len(own) * width, 256).float().view(-1, width) for own in indices]
        touched, places = torch.cat(indices).unique(return_inverse=True)
        sums = values[0].new_zeros(len(touched), width).index_add_(0, places, torch.cat(values))
        arguments = indices[self._rank], values[self._rank], rows

        def call() -> Tensor:
            return _joined(public.car_sparse_allreduce(*arguments, group_name=name))

        label = f"sparse allreduce of {[len(own) for own in indices]} x {width} in {name!r}"
        return Case(label, call, _joined([touched, sums]), capturable=False)

    def _batches(self, name: str) -> Case:
        """Each rank's own bags are sent and looked up, and the sums go back and forth once more."""
        count, dim = self._shared.randint(1, 6), self._size(128)
        owners = self._shared.choices(self._ranks, k=count)
        batches = [self._size(100) for _ in self._ranks]
        tables = self._whole(count * 20 * dim, 256).view(count, 20, dim).float()
        # Every rank draws all ranks' numbers, so that they go on to make the same cases.
        sizes = [self._whole(count * batch, 5) for batch in batches][self._rank]
        indices = self._whole(4 * count * max(batches), 20)
        bags = torch.repeat_interleave(sizes)
        rows = tables[bags // batches[self._rank], indices[: len(bags)]]
        sums = tables.new_zeros(len(sizes), dim).index_add_(0, bags, rows)
        shards = [table for table, owner in zip(tables, owners, strict=True) if owner == self._rank]
        lists, group = (batches, owners, [dim] * count), {"group_name": name}
        sent = sizes, indices, None, batches, owners, [20] * count, len(batches) * len(indices)

        def call() -> Tensor:
            offsets, own, _ = public.car_jagged_alltoall(*sent, padded=True, **group)
            found = public.car_pooled_lookup(shards, own, offsets, *lists, **group)
            back = public.car_pooled_alltoall(found, *lists, reverse=True, **group)
            return _bytes_of(public.car_pooled_alltoall(back, *lists, **group))

        label = f"batches of {batches} for tables of width {dim} on {owners} in {name!r}"
        expected = sums.view(count, -1, dim).transpose(0, 1).contiguous()
        return Case(label, call, _bytes_of(expected), 4, most_bytes=4 * max(batches) * count * dim)

    def _table(self, width: int) -> tuple[Tensor, Tensor, int, dict[str, Any]]:
        """Whole values, whose sums are exact; this rank's shard and its offset; and the options."""
        rows = self._size(200)
        codes = self._whole(rows * width, 256).view(rows, width)
        options: dict[str, Any] = {}
        stored = values = codes.to(self._shared.choice(_FLOATS))
        if self._shared.random() < 0.3:
            pair = torch.tensor([2, -3], dtype=torch.half, device=codes.device).view(torch.uint8)
            stored = torch.cat([pair.expand(rows, 4), codes.to(torch.uint8)], 1)
            values, options = (2 * codes - 3).float(), {"format": "tbe8", "embedding_dim": width}
        cuts = [0, *sorted(self._shared.randint(0, rows) for _ in self._ranks[1:]), rows]
        begin, end = cuts[self._rank : self._rank + 2]
        return values, stored[begin:end].clone(), begin, options

    def _size(self, most: int) -> int:
        """Of any magnitude, and often a multiple of 8, as the fastest kernels want."""
        size = int(most ** self._shared.random())
        return size if self._shared.random() < 0.5 else max(size // 8 * 8, 1)

    def _values(self, count: int, dtype: torch.dtype) -> Tensor:
        noise = self._noise.narrow(0, self._shared.randrange(_LONGEST), count)
        return (noise if dtype.is_floating_point else noise.view(torch.int32)).to(dtype, copy=True)

    def _whole(self, count: int, below: int) -> Tensor:
        return self._values(count, torch.int64) % below


def _reduced(inputs: Sequence[Tensor], bias: Tensor | None, op: str, codec: str) -> Tensor:
    dtype = inputs[0].dtype
    wide = torch.float32 if dtype.itemsize == 2 else dtype

    def as_sent(values: Tensor) -> Tensor:
        if codec in _CODECS:
            values = public.car_decode(public.car_encode(values, codec), codec, values.shape)
        return values.to(wide)

    combine: Any = {"max": torch.maximum, "min": torch.minimum}.get(op, torch.add)
    total = functools.reduce(combine, map(as_sent, inputs))
    if op == "avg":
        # By a number, a GPU would multiply with its rounded inverse.
        total = total / total.new_full((1,), len(inputs))
    total = as_sent(total)
    return (total if bias is None else total + bias.to(wide)).to(dtype)
