// The c10d::Backend behind init_process_group("arb"): a thin adapter over the C core's queue.
//
// Our plans run allreduce, reduce-scatter, all-gather and barrier. Any other collective takes its
// turn in the same queue: the ranks compare its description, and Gloo then runs it. Sends and
// receives must not queue, so they go straight to a second Gloo group.
//
// The virtual methods of c10d::Backend differ between versions of torch. Those that some version
// lacks are not marked `override`.
#include <ATen/ops/scalar_tensor.h>
#include <ATen/record_function.h>
#include <torch/csrc/api/include/torch/version.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/utils/pybind.h>

#include <pybind11/chrono.h>

#include "work.hpp"

namespace arb {

namespace py = pybind11;
using namespace c10d;
using BackendPtr = c10::intrusive_ptr<Backend>;
using Lists = std::vector<Tensors>;

// In older versions of torch, some options do not say whether the caller will wait at once.
template <typename Options> auto is_async(const Options &options, int) -> decltype(bool(options.asyncOp))
{
    return options.asyncOp;
}

template <typename Options> bool is_async(const Options &, long)
{
    return true;
}

class ArbBackend : public Backend {
public:
    // `group` is the Python half, a torch_group.Group. It owns the queue and both Gloo groups.
    ArbBackend(py::object group, uintptr_t queue, const BackendPtr &in_turn, const BackendPtr &direct,
               std::shared_ptr<Completions> completions, Milliseconds timeout)
        : Backend(direct->getRank(), direct->getSize()), group_(std::move(group)), completions_(std::move(completions)),
          queue_(reinterpret_cast<arb_queue *>(queue)), in_turn_(in_turn), direct_(direct),
          options_(c10::make_intrusive<Options>("arb", timeout))
    {
        arb_retain(queue_);
    }

    ~ArbBackend() override
    {
        if (Py_IsInitialized()) {
            py::gil_scoped_acquire gil;
            try {
                group_.attr("close")();
            } catch (py::error_already_set &error) {
                error.discard_as_unraisable("closing an arb process group");
            }
            group_ = py::object();
        } else {
            group_.release(); // Python has ended, and its exit handlers have closed the group
        }
        arb_release(queue_);
    }

    const py::object &group() const { return group_; }

    // The life of the group.

    const std::string getBackendName() const override { return "arb"; }
    void setSequenceNumberForGroup() override {}
    uint64_t getSequenceNumberForGroup() override { return arb_calls_submitted(queue_); }
    c10::intrusive_ptr<Options> getBackendOptions() { return options_; }

    void setTimeout(Milliseconds timeout)
    {
        options_->timeout = timeout;
        py::gil_scoped_acquire gil;
        group_.attr("set_timeout")(timeout);
    }

    // torch calls this once it has made all of the group's backends.
    void setGroupUid(const std::string &name)
    {
        Backend::setGroupUid(name);
        py::gil_scoped_acquire gil;
        group_.attr("start_recording")();
    }

    void abort()
    {
        py::gil_scoped_acquire gil;
        group_.attr("abort")();
    }

    void shutdown()
    {
        py::gil_scoped_acquire gil;
        group_.attr("close")();
    }

    bool supportsShrinking() const { return true; }

    BackendPtr shrink(const std::vector<int64_t> &excluded, int, const c10::intrusive_ptr<Options> &options)
    {
        py::gil_scoped_acquire gil;
        return group_.attr("shrink")(excluded, (options ? options : options_)->timeout).cast<BackendPtr>();
    }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 9
    // torch splits every backend of a group, so beside NCCL it needs this one to split too.
    BackendPtr split(const c10::intrusive_ptr<Store> &store, const std::vector<int> &ranks,
                     const c10::intrusive_ptr<Options> &options)
    {
        const auto own = std::find(ranks.begin(), ranks.end(), rank_);
        if (own == ranks.end())
            return nullptr;
        py::gil_scoped_acquire gil;
        return group_.attr("split")(store, ranks, options->timeout, options->group_name).cast<BackendPtr>();
    }
#endif

    // Allreduce.

    WorkPtr allreduce(Tensors &tensors, const AllreduceOptions &options) override
    {
        const Call call{OpType::ALLREDUCE, "arb:all_reduce", tensors, tensors};
        const auto description = Description("allreduce").of(tensors).op(options.reduceOp);
        if (const auto kind = tensors.size() == 1 ? reduction(ALLREDUCE, tensors, options.reduceOp) : std::nullopt)
            return run(call, options, [&](QueuedWork &work) { work.add(description, *kind, tensors); });
        return hand_over(call, Description(description).divided_as(tensors), options, [=](Backend &gloo, StandIns &plain) {
            Tensors all = plain.for_writing(tensors);
            return gloo.allreduce(all, options);
        });
    }

    WorkPtr allreduce_sparse(Tensors &tensors, const AllreduceOptions &options) override
    {
        return allreduce(tensors, options);
    }

    WorkPtr allreduce_coalesced(Tensors &tensors, const AllreduceCoalescedOptions &options) override
    {
        const Call call{OpType::COALESCED, "arb:all_reduce", tensors, tensors};
        const auto description = Description("allreduce").of(tensors).op(options.reduceOp).divided_as(tensors);
        if (const auto kind = reduction(ALLREDUCE, tensors, options.reduceOp))
            return run(call, options, [&](QueuedWork &work) { work.add(description, *kind, tensors); });
        return hand_over(call, Description(description).in_list_form(), options, [=](Backend &gloo, StandIns &plain) {
            Tensors all = plain.for_writing(tensors);
            return gloo.allreduce_coalesced(all, options);
        });
    }

    // Reduce-scatter.

    WorkPtr reduce_scatter(Tensors &outputs, Lists &inputs, const ReduceScatterOptions &options) override
    {
        const Tensors blocks = flattened(inputs);
        const Call call{OpType::REDUCE_SCATTER, "arb:reduce_scatter", blocks, outputs};
        auto description = Description("reduce_scatter").of(blocks).op(options.reduceOp);
        const auto kind = reduction(REDUCE_SCATTER, outputs, options.reduceOp);
        if (kind && outputs.size() == 1 && are_blocks(blocks, outputs[0])) {
            mark_changed(outputs);
            return run(call, options, [&](QueuedWork &work) { work.add(description, *kind, blocks, outputs); });
        }
        return hand_over(call, description.divided_as(blocks), options, [=](Backend &gloo, StandIns &plain) {
            Tensors owed = plain.for_writing(outputs);
            Lists given = plain.for_reading(inputs);
            return gloo.reduce_scatter(owed, given, options);
        });
    }

    WorkPtr _reduce_scatter_base(at::Tensor &output, at::Tensor &input, const ReduceScatterOptions &options) override
    {
        Tensors outputs{output}, inputs{input};
        return reduce_scatter_tensor_coalesced(outputs, inputs, options);
    }

    WorkPtr reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs, const ReduceScatterOptions &options) override
    {
        const Call call{OpType::_REDUCE_SCATTER_BASE, "arb:reduce_scatter", inputs, outputs};
        const auto describe = [&](at::TensorList wholes) {
            return Description("reduce_scatter").of(wholes).op(options.reduceOp).divided_as(inputs);
        };
        const auto kind = reduction(REDUCE_SCATTER, outputs, options.reduceOp);
        if (kind && are_wholes(inputs, outputs)) {
            mark_changed(outputs);
            return run(call, options, [&](QueuedWork &work) {
                for (size_t i = 0; i < inputs.size(); i++)
                    work.add(describe(inputs[i]), *kind, inputs[i], outputs[i]);
            });
        }
        return hand_over(call, describe(inputs).in_list_form(), options, [=](Backend &gloo, StandIns &plain) {
            Tensors owed = plain.for_writing(outputs), given = plain.for_reading(inputs);
            return gloo.reduce_scatter_tensor_coalesced(owed, given, options);
        });
    }

    // All-gather.

    WorkPtr allgather(Lists &outputs, Tensors &inputs, const AllgatherOptions &options) override
    {
        const Tensors blocks = flattened(outputs);
        const Call call{OpType::ALLGATHER, "arb:all_gather", inputs, blocks};
        auto description = Description("allgather").of(blocks);
        if (inputs.size() == 1 && are_like(inputs, inputs[0]) && are_blocks(blocks, inputs[0])) {
            mark_changed(blocks);
            return run(call, options, [&](QueuedWork &work) { work.add(description, GATHER_BYTES, inputs, blocks); });
        }
        return hand_over(call, description.divided_as(blocks), options, [=](Backend &gloo, StandIns &plain) {
            Lists owed = plain.for_writing(outputs);
            Tensors given = plain.for_reading(inputs);
            return gloo.allgather(owed, given, options);
        });
    }

    // Here `outputs` has a list for each rank, which is laid out as `inputs` is.
    WorkPtr allgather_coalesced(Lists &outputs, Tensors &inputs, const AllgatherOptions &options) override
    {
        const Tensors all = flattened(outputs);
        const Call call{OpType::ALLGATHER_COALESCED, "arb:all_gather", inputs, all};
        auto description = Description("allgather").of(inputs, size_).divided_as(inputs);
        bool fits = !inputs.empty() && are_like(inputs, inputs[0]) && are_like(all, inputs[0]);
        fits = fits && outputs.size() == size_t(size_);
        for (const Tensors &list : outputs)
            fits = fits && std::equal(list.begin(), list.end(), inputs.begin(), inputs.end(), have_one_shape);
        if (fits) {
            mark_changed(all);
            return run(call, options, [&](QueuedWork &work) { work.add(description, GATHER_BYTES, inputs, all); });
        }
        return hand_over(call, description.in_list_form(), options, [=](Backend &gloo, StandIns &plain) {
            Lists owed = plain.for_writing(outputs);
            Tensors given = plain.for_reading(inputs);
            return gloo.allgather_coalesced(owed, given, options);
        });
    }

    WorkPtr _allgather_base(at::Tensor &output, at::Tensor &input, const AllgatherOptions &options) override
    {
        Tensors outputs{output}, inputs{input};
        return allgather_into_tensor_coalesced(outputs, inputs, options);
    }

    WorkPtr allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs, const AllgatherOptions &options) override
    {
        const Call call{OpType::_ALLGATHER_BASE, "arb:all_gather", inputs, outputs};
        const auto describe = [&](at::TensorList wholes) {
            return Description("allgather").of(wholes).divided_as(outputs);
        };
        if (are_wholes(outputs, inputs)) {
            mark_changed(outputs);
            return run(call, options, [&](QueuedWork &work) {
                for (size_t i = 0; i < inputs.size(); i++)
                    work.add(describe(outputs[i]), GATHER_BYTES, inputs[i], outputs[i]);
            });
        }
        return hand_over(call, describe(outputs).in_list_form(), options, [=](Backend &gloo, StandIns &plain) {
            Tensors owed = plain.for_writing(outputs), given = plain.for_reading(inputs);
            return gloo.allgather_into_tensor_coalesced(owed, given, options);
        });
    }

    WorkPtr barrier(const BarrierOptions &options) override
    {
        const Tensors none;
        const Call call{OpType::BARRIER, "arb:barrier", none, none};
        return run(call, options, [](QueuedWork &work) { work.add_meeting(Description("barrier")); });
    }

    // The collectives that Gloo runs.

    WorkPtr broadcast(Tensors &tensors, const BroadcastOptions &options) override
    {
        const Call call{OpType::BROADCAST, "arb:broadcast", tensors, tensors};
        const auto description = Description("broadcast").of(tensors).root(options.rootRank);
        const bool is_source = options.rootRank == rank_ && tensors.size() == 1;
        return hand_over(call, description, options, [=](Backend &gloo, StandIns &plain) {
            Tensors all = is_source ? plain.for_reading(tensors) : plain.for_writing(tensors);
            return gloo.broadcast(all, options);
        });
    }

    WorkPtr reduce(Tensors &tensors, const ReduceOptions &options) override
    {
        const Call call{OpType::REDUCE, "arb:reduce", tensors, tensors};
        const auto description = Description("reduce").of(tensors).op(options.reduceOp).root(options.rootRank);
        return hand_over(call, description, options, [=](Backend &gloo, StandIns &plain) {
            Tensors all = plain.for_writing(tensors);
            return gloo.reduce(all, options);
        });
    }

    WorkPtr gather(Lists &outputs, Tensors &inputs, const GatherOptions &options) override
    {
        const Tensors blocks = flattened(outputs);
        const Call call{OpType::GATHER, "arb:gather", inputs, blocks};
        const auto description = Description("gather").of(inputs, size_).root(options.rootRank);
        return hand_over(call, description, options, [=](Backend &gloo, StandIns &plain) {
            Lists owed = plain.for_writing(outputs);
            Tensors given = plain.for_reading(inputs);
            return gloo.gather(owed, given, options);
        });
    }

    WorkPtr scatter(Tensors &outputs, Lists &inputs, const ScatterOptions &options) override
    {
        const Tensors blocks = flattened(inputs);
        const Call call{OpType::SCATTER, "arb:scatter", blocks, outputs};
        const auto description = Description("scatter").of(outputs, size_).root(options.rootRank);
        return hand_over(call, description, options, [=](Backend &gloo, StandIns &plain) {
            Tensors owed = plain.for_writing(outputs);
            Lists given = plain.for_reading(inputs);
            return gloo.scatter(owed, given, options);
        });
    }

    WorkPtr alltoall_base(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &output_splits,
                          std::vector<int64_t> &input_splits, const AllToAllOptions &options) override
    {
        const Tensors outputs{output}, inputs{input};
        const Call call{OpType::ALLTOALL_BASE, "arb:all_to_all", inputs, outputs};
        auto description = Description("alltoall").of(inputs);
        at::Tensor checksum;
        if (!output_splits.empty() || !input_splits.empty()) {
            description.of_any_length();
            const uint64_t sent = hash_of_parts(input, input_splits, true);
            checksum = at::scalar_tensor(int64_t(sent - hash_of_parts(output, output_splits, false)),
                                         at::TensorOptions().dtype(at::kLong).device(at::kCPU));
        }
        const auto start = [=](Backend &gloo, StandIns &plain) {
            if (checksum.defined() && *checksum.data_ptr<int64_t>() != 0)
                raise("the ranks' splits do not fit together: what one rank sends to another in this "
                      "all-to-all is not what that one expects from it");
            Tensors owed = plain.for_writing(outputs), given = plain.for_reading(inputs);
            auto owed_splits = output_splits, given_splits = input_splits;
            return gloo.alltoall_base(owed[0], given[0], owed_splits, given_splits, options);
        };
        return hand_over(call, description, options, start, checksum);
    }

    WorkPtr alltoall(Tensors &outputs, Tensors &inputs, const AllToAllOptions &options) override
    {
        const Call call{OpType::ALLTOALL, "arb:all_to_all", inputs, outputs};
        const auto description = Description("alltoall").of(inputs).in_list_form();
        return hand_over(call, description, options, [=](Backend &gloo, StandIns &plain) {
            Tensors owed = plain.for_writing(outputs), given = plain.for_reading(inputs);
            return gloo.alltoall(owed, given, options);
        });
    }

    // What goes straight to Gloo.

    WorkPtr send(Tensors &tensors, int peer, int tag) override
    {
        if (tag == std::numeric_limits<int32_t>::max()) // ABORT_TAG in gloo.py
            raise("the tag " + std::to_string(tag) + " is arb's own; use a lower one");
        return message(OpType::SEND, "arb:send", tensors, [&](Backend &gloo) {
            const at::NoGradGuard no_grad;
            Tensors given = StandIns().for_reading(tensors); // Gloo's Work keeps them alive
            return gloo.send(given, peer, tag);
        });
    }

    WorkPtr recv(Tensors &tensors, int peer, int tag) override
    {
        refuse_views(tensors);
        return message(OpType::RECV, "arb:recv", tensors, [&](Backend &gloo) { return gloo.recv(tensors, peer, tag); });
    }

    WorkPtr recvAnysource(Tensors &tensors, int tag) override
    {
        refuse_views(tensors);
        return message(OpType::RECVANYSOURCE, "arb:recvAnySource", tensors,
                       [&](Backend &gloo) { return gloo.recvAnysource(tensors, tag); });
    }

    void monitoredBarrier(const BarrierOptions &options, bool waits_for_all) override
    {
        use(direct_)->monitoredBarrier(options, waits_for_all);
    }

private:
    static constexpr uint64_t HANDED_OVER = 1ull << 63;
    using WeakBackend = c10::weak_intrusive_ptr<Backend>;

    // What torch's profiler and the caller's Work know of a call.
    struct Call {
        OpType type;
        const char *title;
        const Tensors &inputs, &results;
    };

    // Makes a Work, lets `fill` add its calls, and submits them.
    template <typename Options, typename Fill> WorkPtr run(const Call &call, const Options &options, Fill fill)
    {
        auto work = c10::make_intrusive<QueuedWork>(queue_, completions_, rank_, call.type, call.title, call.inputs, call.results);
        fill(*work);
        work->submit(is_async(options, 0), options.timeout);
        return work;
    }

    // Has Gloo run a collective, once the ranks have compared its description. `start` begins it.
    // By then, any `checksum` holds the sum of all ranks' values.
    template <typename Options>
    WorkPtr hand_over(const Call &call, Description description, const Options &options,
                      std::function<WorkPtr(Backend &, StandIns &)> start, const at::Tensor &checksum = {})
    {
        description.add_detail(HANDED_OVER); // so that it matches no call that our plans run
        const Tensors &some = call.inputs.empty() ? call.results : call.inputs;
        if (!some.empty() && !some[0].is_cpu()) { // Gloo must see the caller's current stream
            const Tensors none;
            const auto meet = [&](QueuedWork &work) {
                checksum.defined() ? work.add(description, SUM_OF_LONGS, checksum) : work.add_meeting(description);
            };
            run(Call{call.type, nullptr, none, none}, options, meet)->wait();
            StandIns unused;
            return start(*use(direct_), unused);
        }
        const bool is_inferring = c10::InferenceMode::is_enabled();
        auto action = [gloo = in_turn_, is_inferring, start = std::move(start)] {
            const c10::InferenceMode inference(is_inferring);
            const at::NoGradGuard no_grad;
            const BackendPtr alive = gloo.lock();
            if (!alive)
                raise("the group has been closed");
            StandIns plain;
            start(*alive, plain)->wait();
            plain.copy_back();
        };
        return run(call, options, [&](QueuedWork &work) {
            checksum.defined() ? work.add_meeting(description, std::move(action), checksum)
                               : work.add_meeting(description, std::move(action));
        });
    }

    // Adds up a hash of the sender, the receiver and the length of each part of an all-to-all's
    // tensor. Over all ranks, the parts that are sent must give the same as those that are expected.
    uint64_t hash_of_parts(const at::Tensor &tensor, const std::vector<int64_t> &splits, bool is_sent) const
    {
        const int64_t rows = tensor.dim() ? tensor.size(0) : 1, row = rows ? tensor.numel() / rows : 0;
        uint64_t sum = 0;
        for (int peer = 0; peer < size_; peer++) {
            const uint64_t length = row * (size_t(peer) < splits.size() ? splits[peer] : rows / size_);
            const uint64_t pair = is_sent ? uint64_t(rank_) * size_ + peer : uint64_t(peer) * size_ + rank_;
            uint64_t weight = (pair + 1) * 0x9e3779b97f4a7c15u;
            weight = (weight ^ weight >> 32) * 0x2545f4914f6cdd1du;
            sum += length * (weight | 1);
        }
        return sum;
    }

    template <typename Start> WorkPtr message(OpType type, const char *title, const Tensors &tensors, Start start)
    {
        WorkPtr gloos;
        {
            const at::DisableRecordFunctionGuard unseen; // or the profiler would show it twice
            gloos = start(*use(direct_));
        }
        return c10::make_intrusive<Message>(rank_, type, title, tensors, std::move(gloos));
    }

    BackendPtr use(const WeakBackend &gloo) const
    {
        refuse_if_forked(queue_);
        BackendPtr alive = gloo.lock();
        if (!alive)
            raise(std::string("this group cannot be used any more: ") + arb_failure(queue_));
        return alive;
    }

    static void refuse_views(const Tensors &tensors)
    {
        for (const at::Tensor &tensor : tensors)
            if (tensor.is_neg() || tensor.is_conj())
                raise("cannot receive into a negated or conjugated view; pass a plain tensor");
    }

    // Returns the kind of plan that reduces `tensors`, or nothing if ours cannot.
    static std::optional<arb_plan_kind> reduction(Collective collective, const Tensors &tensors, const ReduceOp &op)
    {
        if (tensors.empty() || !are_like(tensors, tensors[0]))
            return std::nullopt;
        return plan_kind(collective, tensors[0], op);
    }

    static bool have_one_shape(const at::Tensor &one, const at::Tensor &other)
    {
        return one.sizes() == other.sizes();
    }

    // Whether `blocks` has a tensor like `model` for each rank.
    bool are_blocks(const Tensors &blocks, const at::Tensor &model) const
    {
        const auto is_as_long = [&](const at::Tensor &block) { return block.numel() == model.numel(); };
        return blocks.size() == size_t(size_) && are_like(blocks, model) &&
               std::all_of(blocks.begin(), blocks.end(), is_as_long);
    }

    // Whether each of `wholes` holds one of its match in `blocks` for each rank.
    bool are_wholes(const Tensors &wholes, const Tensors &blocks) const
    {
        const auto fits = [&](const at::Tensor &whole, const at::Tensor &block) {
            return are_like({whole, block}, block) && whole.numel() == block.numel() * size_;
        };
        return !blocks.empty() && std::equal(wholes.begin(), wholes.end(), blocks.begin(), blocks.end(), fits);
    }

    py::object group_;
    const std::shared_ptr<Completions> completions_;
    arb_queue *const queue_;
    const WeakBackend in_turn_, direct_;
    const c10::intrusive_ptr<Options> options_;
};

// `gloos_name` is that under which the flight recorder shows the calls that Gloo runs.
BackendPtr make_backend(py::object group, uintptr_t queue, BackendPtr in_turn, BackendPtr direct,
                        std::shared_ptr<Completions> completions, Milliseconds timeout, const std::string &gloos_name)
{
    in_turn->setGroupUid(gloos_name);
    main_thread = py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
    return c10::make_intrusive<ArbBackend>(std::move(group), queue, in_turn, direct, std::move(completions), timeout);
}

} // namespace arb

PYBIND11_MODULE(arb_c10d, module)
{
    using namespace arb;
    py::class_<Completions, std::shared_ptr<Completions>>(module, "Completions", py::module_local())
        .def(py::init<>())
        .def("run", &Completions::run, py::call_guard<WithoutGil>())
        .def("stop", &Completions::stop);
    module.def("make_backend", &make_backend);
    module.def("group_of", [](BackendPtr backend) -> py::object {
        const auto *ours = dynamic_cast<ArbBackend *>(backend.get());
        return ours ? ours->group() : py::none();
    });
}
