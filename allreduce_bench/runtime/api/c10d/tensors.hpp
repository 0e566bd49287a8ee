// Between torch's tensors and the plain memory that the C core works on.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/SmallVector.h>

#include <vector>

namespace arb {

using Tensors = std::vector<at::Tensor>;

// Whether the tensor's memory holds its values as they are, in index order.
inline bool is_plain(const at::Tensor &tensor)
{
    if (!tensor.is_contiguous() || tensor.is_neg() || tensor.is_conj() || tensor._is_zerotensor())
        return false;
    return reinterpret_cast<uintptr_t>(tensor.data_ptr()) % tensor.element_size() == 0;
}

inline bool is_dense_on_host(const at::Tensor &tensor)
{
    return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_quantized();
}

// Whether all are dense host tensors of the type of `model`.
inline bool are_like(at::TensorList tensors, const at::Tensor &model)
{
    for (const at::Tensor &tensor : tensors)
        if (!is_dense_on_host(tensor) || tensor.scalar_type() != model.scalar_type())
            return false;
    return true;
}

inline int64_t total_length(at::TensorList tensors)
{
    int64_t total = 0;
    for (const at::Tensor &tensor : tensors)
        total += tensor.numel();
    return total;
}

inline Tensors flattened(const std::vector<Tensors> &lists)
{
    Tensors all;
    for (const Tensors &list : lists)
        all.insert(all.end(), list.begin(), list.end());
    return all;
}

// Returns plain copies of `tensors`, for a library that would overwrite them.
inline Tensors copies_of(Tensors tensors)
{
    for (at::Tensor &tensor : tensors)
        if (tensor.layout() == at::kStrided)
            tensor = tensor.detach().clone(at::MemoryFormat::Contiguous);
    return tensors;
}

// Makes autograd notice that the tensors are about to change, as Gloo's gathers and scatters do.
inline void mark_changed(at::TensorList tensors)
{
    for (const at::Tensor &tensor : tensors)
        if (!tensor.is_inference())
            tensor.unsafeGetTensorImpl()->bump_version();
}

// Within this scope, copies are invisible to autograd and to the user's dispatch modes.
struct QuietCopies {
    c10::InferenceMode inference;
    c10::impl::ExcludeDispatchKeyGuard hidden{
        c10::DispatchKeySet({c10::DispatchKey::ADInplaceOrView, c10::DispatchKey::Python,
                             c10::DispatchKey::PythonTLSSnapshot})};
};

// Tensors that stand for one vector, end to end. Unless they are one plain tensor, the C core works
// on a packed copy of them.
class Vector {
public:
    Vector() = default;
    explicit Vector(at::TensorList tensors) : tensors_(tensors.begin(), tensors.end()) {}

    bool empty() const { return tensors_.empty(); }
    size_t bytes() const { return total_length(tensors_) * tensors_[0].element_size(); }

    // Returns the address of the vector's values.
    char *for_reading(bool must_copy = false)
    {
        if (!must_copy && lies_in_place())
            return own_address();
        QuietCopies quiet;
        allocate();
        for_each_part([](const at::Tensor &tensor, const at::Tensor &part) { part.copy_(tensor); });
        return static_cast<char *>(packed_.data_ptr());
    }

    // Returns an address at which to write new values. `unpack` must follow.
    char *for_writing()
    {
        if (lies_in_place())
            return own_address();
        QuietCopies quiet;
        allocate();
        return static_cast<char *>(packed_.data_ptr());
    }

    void unpack()
    {
        if (!packed_.defined())
            return;
        QuietCopies quiet;
        for_each_part([](const at::Tensor &tensor, const at::Tensor &part) { tensor.copy_(part); });
    }

    void release()
    {
        tensors_.clear();
        packed_.reset();
    }

private:
    bool lies_in_place() const { return tensors_.size() == 1 && is_plain(tensors_[0]); }

    char *own_address() const
    {
        const at::Tensor &tensor = tensors_[0];
        const size_t end = tensor.storage_offset() * tensor.element_size() + tensor.nbytes();
        TORCH_CHECK(end <= tensor.storage().nbytes(), "the tensor's storage has been freed or shrunk");
        return static_cast<char *>(tensor.data_ptr());
    }

    void allocate() { packed_ = tensors_[0].new_empty({total_length(tensors_)}); }

    template <typename Action> void for_each_part(Action action) const
    {
        int64_t start = 0;
        for (const at::Tensor &tensor : tensors_) {
            action(tensor, packed_.narrow(0, start, tensor.numel()).view(tensor.sizes()));
            start += tensor.numel();
        }
    }

    c10::SmallVector<at::Tensor, 1> tensors_;
    at::Tensor packed_;
};

// Plain stand-ins for views, which Gloo would read and write as if they were plain.
class StandIns {
public:
    Tensors for_reading(const Tensors &tensors) { return replace(tensors, false); }
    Tensors for_writing(const Tensors &tensors) { return replace(tensors, true); }

    std::vector<Tensors> for_reading(const std::vector<Tensors> &lists) { return replace(lists, false); }
    std::vector<Tensors> for_writing(const std::vector<Tensors> &lists) { return replace(lists, true); }

    void copy_back() const
    {
        QuietCopies quiet;
        for (const auto &[view, stand_in] : written_)
            view.copy_(stand_in);
    }

private:
    Tensors replace(Tensors tensors, bool is_written)
    {
        for (at::Tensor &tensor : tensors) {
            if (!is_dense_on_host(tensor) || is_plain(tensor))
                continue;
            const at::Tensor stand_in = tensor.new_empty(tensor.sizes()).copy_(tensor);
            if (is_written)
                written_.emplace_back(tensor, stand_in);
            tensor = stand_in;
        }
        return tensors;
    }

    std::vector<Tensors> replace(std::vector<Tensors> lists, bool is_written)
    {
        for (Tensors &list : lists)
            list = replace(list, is_written);
        return lists;
    }

    std::vector<std::pair<at::Tensor, at::Tensor>> written_;
};

} // namespace arb
