// What a torch call is in the C core's terms: its description, and the kind of plan that runs it.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include <array>
#include <cstring>
#include <optional>
#include <string>

#include "queue.h"
#include "tensors.hpp"

namespace arb {

// These follow COLLECTIVES in collectives/__init__.py, and ITEMSIZE and OPS in elements.py.
enum Collective { ALLREDUCE, REDUCE_SCATTER, ALLGATHER, ALLTOALL, BROADCAST, REDUCE };
constexpr std::array OUR_TYPES = {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16,
                                  at::kInt,   at::kLong,   at::kChar, at::kByte};
constexpr std::array OUR_OPS = {c10d::ReduceOp::SUM, c10d::ReduceOp::PRODUCT, c10d::ReduceOp::MIN,
                                c10d::ReduceOp::MAX, c10d::ReduceOp::AVG};
constexpr int32_t UINT8 = 7, SUM = 0;
static_assert(OUR_TYPES[UINT8] == at::kByte);
// These collectives only copy, so one plan for bytes serves every type.
constexpr arb_plan_kind GATHER_BYTES = {ALLGATHER, UINT8, SUM}, BROADCAST_BYTES = {BROADCAST, UINT8, SUM};
constexpr arb_plan_kind EVEN_BLOCKS = {ALLTOALL, UINT8, SUM}, UNEVEN_BLOCKS = {ALLTOALL, UINT8, SUM, 0, true};

// Returns nothing unless the C core has the tensor's type and the operator.
inline std::optional<arb_plan_kind> plan_kind(Collective collective, const at::Tensor &tensor,
                                              const c10d::ReduceOp &op)
{
    const auto type = std::find(OUR_TYPES.begin(), OUR_TYPES.end(), tensor.scalar_type());
    const auto found = std::find(OUR_OPS.begin(), OUR_OPS.end(), op.op_);
    if (type == OUR_TYPES.end() || found == OUR_OPS.end())
        return std::nullopt;
    return arb_plan_kind{collective, int32_t(type - OUR_TYPES.begin()), int32_t(found - OUR_OPS.begin())};
}

inline const char *name_of(at::ScalarType type)
{
    switch (type) {
    case at::kFloat: return "float32";
    case at::kDouble: return "float64";
    case at::kHalf: return "float16";
    case at::kBFloat16: return "bfloat16";
    case at::kChar: return "int8";
    case at::kByte: return "uint8";
    case at::kShort: return "int16";
    case at::kInt: return "int32";
    case at::kLong: return "int64";
    case at::kBool: return "bool";
    case at::kComplexFloat: return "complex64";
    case at::kComplexDouble: return "complex128";
    default: return c10::toString(type);
    }
}

inline const char *name_of(const c10d::ReduceOp &op)
{
    switch (op.op_) {
    case c10d::ReduceOp::SUM: return "sum";
    case c10d::ReduceOp::PRODUCT: return "prod";
    case c10d::ReduceOp::MIN: return "min";
    case c10d::ReduceOp::MAX: return "max";
    case c10d::ReduceOp::AVG: return "avg";
    case c10d::ReduceOp::BAND: return "band";
    case c10d::ReduceOp::BOR: return "bor";
    case c10d::ReduceOp::BXOR: return "bxor";
    default: return "premul_sum";
    }
}

// Builds an arb_description, as in Description("reduce").of(tensors).op(op).root(0).
struct Description : arb_description {
    explicit Description(const char *name) : arb_description{}
    {
        write(collective, name);
        arb_description::root = -1;
    }

    // The call moves `copies` times the elements of `tensors`.
    Description &of(at::TensorList tensors, int64_t copies = 1)
    {
        if (tensors.empty())
            return *this;
        write(type, name_of(tensors[0].scalar_type()));
        itemsize = int32_t(tensors[0].element_size());
        count = total_length(tensors) * copies;
        // A sparse call, one on a GPU and one on the host take different ways through Gloo.
        add_detail(tensors[0].is_sparse() + 2 * !tensors[0].is_cpu());
        return *this;
    }

    // Ranks must also agree on how the elements are divided among `tensors`.
    Description &divided_as(at::TensorList tensors)
    {
        for (size_t i = 1; i < tensors.size(); i++)
            add_detail(tensors[i].numel() + 1);
        return *this;
    }

    Description &op(const c10d::ReduceOp &reduction)
    {
        write(arb_description::op, name_of(reduction));
        return *this;
    }

    Description &root(int64_t rank)
    {
        arb_description::root = int32_t(rank);
        return *this;
    }

    Description &of_any_length()
    {
        count = -1;
        return *this;
    }

    // Gloo runs a call on a list of tensors in another way than the same call on one tensor.
    Description &in_list_form() { return add_detail(1); }

    Description &add_detail(uint64_t value)
    {
        detail = detail * 0x9e3779b97f4a7c15u + value;
        return *this;
    }

private:
    template <size_t N> static void write(char (&field)[N], const char *text)
    {
        std::strncpy(field, text, N - 1);
    }
};

} // namespace arb
