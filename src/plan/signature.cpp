#include "plan/signature.h"

#include "format/layout.h"
#include "format/text.h"

namespace car {
namespace {

struct Field {
  int shift;
  int bits;

  template <class T>
  constexpr uint64_t put(T value) const {
    return (static_cast<uint64_t>(value) & mask()) << shift;
  }

  template <class T>
  constexpr T get(uint64_t word) const {
    return static_cast<T>((word >> shift) & mask());
  }

  constexpr bool holds(auto value) const { return static_cast<uint64_t>(value) <= mask(); }
  constexpr uint64_t mask() const { return (uint64_t{1} << bits) - 1; }
};

constexpr Field kOperator{0, 6};
constexpr Field kDType{6, 4};
constexpr Field kOp{10, 2};
constexpr Field kAlgorithm{12, 2};
constexpr Field kHasBias{14, 1};
constexpr Field kCodec{15, 3};
constexpr Field kDigest{kDigestShift, kDigestBits};
constexpr Field kBiasCount = kDigest;
constexpr Field kTag{kDigestShift, 8};
constexpr Field kRank{kDigestShift + 8, kDigestBits - 8};

// `put` drops the bits that do not fit, and two different calls would then look alike.
static_assert(kCodec.holds(Codec::kLossless) && kCodec.shift + kCodec.bits <= kDigestShift);
static_assert(kOperator.holds(Operator::kPooledLookup));
static_assert(kDType.holds(DType::kByte) && kOp.holds(ReduceOp::kMin) &&
              kAlgorithm.holds(Algorithm::kNccl));
static_assert(kDigestShift + kDigestBits <= kCountBits, "a header has a tag beside each word");

std::string describeDigested(const OperatorText& text, const Signature& signature) {
  const uint64_t word = signature.options;
  return concat(text.opening, signature.count, ", dtype=", name(kDType.get<DType>(word)),
                ", op=", name(kOp.get<ReduceOp>(word)), ", codec=", name(kCodec.get<Codec>(word)),
                ", digest of ", text.digested, "=", kDigest.get<int>(word), ")");
}

std::string describeAddressed(const char* function, const char* whom, const Signature& signature) {
  const uint64_t word = signature.options;
  const auto dtype = kDType.get<DType>(word);
  return concat(function, "(size=", signature.count, ", dtype=", name(dtype),
                dtype == DType::kByte ? concat(" of type ", kTag.get<int>(word)) : "", ", ", whom,
                "=", kRank.get<int>(word), ")");
}

}  // namespace

Signature signatureOf(const AllreduceSpec& spec) {
  return {.options = kOperator.put(Operator::kAllreduce) | kDType.put(spec.dtype) |
                     kOp.put(spec.op) | kAlgorithm.put(spec.algorithm) |
                     kHasBias.put(spec.biasCount > 0) | kCodec.put(spec.askedCodec()) |
                     kBiasCount.put(spec.biasCount),
          .count = static_cast<uint64_t>(spec.count),
          .refusals = 0};
}

Signature signatureOf(const DigestedSpec& spec) {
  return {.options = kOperator.put(spec.kind) | kDType.put(spec.dtype) | kOp.put(spec.op) |
                     kCodec.put(spec.codec) | kDigest.put(spec.digest),
          .count = static_cast<uint64_t>(spec.count),
          .refusals = 0};
}

Signature signatureOf(const AddressedSpec& spec) {
  return {.options = kOperator.put(spec.kind) | kDType.put(spec.dtype) | kTag.put(spec.tag) |
                     kRank.put(spec.rank),
          .count = static_cast<uint64_t>(spec.count),
          .refusals = 0};
}

std::string describe(const Signature& signature) {
  const uint64_t word = signature.options;
  const auto kind = kOperator.get<Operator>(word);
  for (const OperatorText& text : kDigestedOperators) {
    if (text.kind == kind) {
      return describeDigested(text, signature);
    }
  }
  switch (kind) {
    case Operator::kAllreduce:
      break;
    case Operator::kBroadcast:
      return describeAddressed("broadcast", "root", signature);
    case Operator::kSend:
      return describeAddressed("send", "peer", signature);
    case Operator::kRecv:
      return describeAddressed("recv", "peer", signature);
    case Operator::kAllocate:
      return "empty()";
    case Operator::kSuspend:
      return "suspend()";
    case Operator::kResume:
      return "resume()";
    default:
      return "a communicator that had failed or was closed";
  }
  return concat("allreduce(size=", signature.count, ", dtype=", name(kDType.get<DType>(word)),
                ", op=", name(kOp.get<ReduceOp>(word)), ", codec=", name(kCodec.get<Codec>(word)),
                ", algorithm=", name(kAlgorithm.get<Algorithm>(word)), ", bias=",
                kHasBias.get<bool>(word) ? concat(kBiasCount.get<int>(word), " elements") : "none",
                ")");
}

}  // namespace car
