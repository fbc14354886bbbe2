// The operators, as a call's header numbers them and as an error describes them.
#pragma once

#include <array>
#include <cstdint>

namespace car {

/// The numbers travel between ranks, so a new operator goes last.
enum class Operator : uint8_t {
  kNone,
  kAllreduce,
  kEmbedding,
  kEmbeddingBags,
  kSparseAllreduce,
  kAllocate,
  kRmsNorm,
  kRmsNormFp8,
  kLinear,
  kReduceScatter,
  kAllGather,
  kAllToAll,
  kUnevenAllToAll,
  kBroadcast,
  kSend,
  kRecv,
  kLinearRmsNorm,
  kRmsNormQuant,
  kExperts,
  kExpertsRmsNorm,
  kSuspend,
  kResume,
  kJaggedAllToAll,
  kPooledAllToAll,
  kPooledLookup,
};

/// An error shows a DigestedSpec as `opening`, the count, some options, and what was `digested`.
struct OperatorText {
  Operator kind;
  const char* opening;
  const char* digested;
};

inline constexpr auto kDigestedOperators = std::to_array<OperatorText>({
    {Operator::kEmbedding, "embedding(size=", "table shape, options and indices"},
    {Operator::kEmbeddingBags,
     "embedding_bags(size=", "table shapes, options, indices and offsets"},
    {Operator::kSparseAllreduce, "sparse_allreduce(row size=", "num_rows and row shape"},
    {Operator::kRmsNorm, "allreduce_rmsnorm(size=", "row size and options"},
    {Operator::kRmsNormFp8, "allreduce_rmsnorm_fp8(size=", "row size and options"},
    {Operator::kRmsNormQuant, "allreduce_rmsnorm_quant(size=", "row size and options"},
    {Operator::kExperts, "moe_allreduce(size=", "row size and routed_scale"},
    {Operator::kExpertsRmsNorm, "moe_allreduce_rmsnorm(size=", "row size and options"},
    {Operator::kLinear, "linear(size=", "row size, bias and options"},
    {Operator::kLinearRmsNorm, "linear_rmsnorm(size=", "row size and options"},
    {Operator::kReduceScatter, "reducescatter(size=", "shape, dim and splits"},
    {Operator::kAllGather, "allgather(whole size=", "shape, type, dim and splits"},
    {Operator::kAllToAll, "alltoall(size=", "shape and type"},
    {Operator::kUnevenAllToAll, "alltoall(with splits, row size=", "type"},
    {Operator::kJaggedAllToAll, "jagged_alltoall(capacity=", "batch_sizes, placement and weights"},
    {Operator::kPooledAllToAll, "pooled_alltoall(width=", "batch_sizes, placement and direction"},
    {Operator::kPooledLookup, "pooled_lookup(width=", "batch_sizes, placement and modes"},
});

}  // namespace car
