// The c10d::Backend behind init_process_group("arb"): a thin adapter over the C core's queue.
//
// Our plans run allreduce, reduce-scatter, all-gather, all-to-all, broadcast, reduce and barrier. Any
// other collective takes its turn in the same queue: the ranks compare its description, and Gloo then
// runs it. Sends and receives must not queue, so they go straight to a second Gloo group.
//
// The virtual methods of c10d::Backend differ between versions of torch. Those that some version
// lacks are not marked `override`.
#include <ATen/record_function.h>
#include <torch/csrc/api/include/torch/version.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/csrc/utils/pybind.h>

#include <pybind11/chrono.h>

#include <numeric>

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
    // `group` is the Python half, a torch_group.BackendState. It owns the queue and both Gloo groups.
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

    // Broadcast and reduce.

    WorkPtr broadcast(Tensors &tensors, const BroadcastOptions &options) override
    {
        const Call call{OpType::BROADCAST, "arb:broadcast", tensors, tensors};
        const auto description = Description("broadcast").of(tensors).root(options.rootRank);
        const bool is_source = options.rootRank == rank_ && tensors.size() == 1;
        if (has_one_root(tensors, options) && is_dense_on_host(tensors[0])) {
            return run(call, options, [&](QueuedWork &work) {
                work.add_rooted(description, BROADCAST_BYTES, tensors, /*is_read=*/is_source, /*is_written=*/!is_source);
            });
        }
        return hand_over(call, description, options, [=](Backend &gloo, StandIns &plain) {
            Tensors all = is_source ? plain.for_reading(tensors) : plain.for_writing(tensors);
            return gloo.broadcast(all, options);
        });
    }

    WorkPtr reduce(Tensors &tensors, const ReduceOptions &options) override
    {
        const Call call{OpType::REDUCE, "arb:reduce", tensors, tensors};
        const auto description = Description("reduce").of(tensors).op(options.reduceOp).root(options.rootRank);
        const bool is_root = options.rootRank == rank_;
        if (const auto kind = has_one_root(tensors, options) ? reduction(REDUCE, tensors, options.reduceOp) : std::nullopt) {
            return run(call, options, [&](QueuedWork &work) {
                work.add_rooted(description, *kind, tensors, /*is_read=*/true, /*is_written=*/is_root);
            });
        }
        return hand_over(call, description, options, [=](Backend &gloo, StandIns &plain) {
            // Gloo overwrites the tensors on every rank, so the ranks other than the root give it copies.
            Tensors all = is_root ? plain.for_writing(tensors) : copies_of(tensors);
            return gloo.reduce(all, options);
        });
    }

    // All-to-all. The description that the ranks compare has no length, since their tensors may differ in
    // length.

    WorkPtr alltoall_base(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &output_splits,
                          std::vector<int64_t> &input_splits, const AllToAllOptions &options) override
    {
        const Tensors outputs{output}, inputs{input};
        const Call call{OpType::ALLTOALL_BASE, "arb:all_to_all", inputs, outputs};
        std::vector<uint64_t> bytes;
        if (input_splits.empty() && output_splits.empty()) {
            add_equal_lengths(bytes, input, "input");
            add_equal_lengths(bytes, output, "output");
        } else {
            add_block_lengths(bytes, input, input_splits, "input");
            add_block_lengths(bytes, output, output_splits, "output");
        }
        const auto description = Description("alltoall").of(inputs).of_any_length();
        return exchange(call, description, std::move(bytes), options, [=](Backend &gloo, StandIns &) {
            auto owed = output, given = input;
            auto owed_splits = output_splits, given_splits = input_splits;
            return gloo.alltoall_base(owed, given, owed_splits, given_splits, options);
        });
    }

    WorkPtr alltoall(Tensors &outputs, Tensors &inputs, const AllToAllOptions &options) override
    {
        const Call call{OpType::ALLTOALL, "arb:all_to_all", inputs, outputs};
        if (inputs.size() != size_t(size_) || outputs.size() != size_t(size_))
            raise(c10::str("an all-to-all among ", size_, " ranks needs that many inputs and outputs, but it got ",
                           inputs.size(), " and ", outputs.size()));
        std::vector<uint64_t> bytes;
        for (const at::Tensor &tensor : flattened({inputs, outputs}))
            bytes.push_back(tensor.numel() * tensor.element_size());
        const auto description = Description("alltoall").of(inputs).of_any_length().in_list_form();
        return exchange(call, description, std::move(bytes), options, [=](Backend &gloo, StandIns &) {
            Tensors owed = outputs, given = inputs;
            return gloo.alltoall(owed, given, options);
        });
    }

    // The collectives that Gloo runs.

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
    template <typename Options>
    WorkPtr hand_over(const Call &call, Description description, const Options &options,
                      std::function<WorkPtr(Backend &, StandIns &)> start)
    {
        description.add_detail(HANDED_OVER); // so that it matches no call that our plans run
        const Tensors &some = call.inputs.empty() ? call.results : call.inputs;
        if (!some.empty() && !some[0].is_cpu()) { // Gloo must see the caller's current stream
            const Tensors none;
            const auto meet = [&](QueuedWork &work) { work.add_meeting(description); };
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
        return run(call, options, [&](QueuedWork &work) { work.add_meeting(description, std::move(action)); });
    }

    // Runs an all-to-all. `bytes` has the length of the block that this rank sends to each rank, and then of
    // the block that it receives from each rank. Unless all tensors are dense, on the host and of one type, the
    // ranks only check the lengths, and then `start_gloo` has Gloo move the data.
    template <typename Start>
    WorkPtr exchange(const Call &call, Description description, std::vector<uint64_t> bytes,
                     const AllToAllOptions &options, Start start_gloo)
    {
        const auto run_stages = [&](const Call &seen_as) {
            auto blocks = std::make_unique<Exchange>(rank_, std::move(bytes), seen_as.inputs, seen_as.results);
            return run(seen_as, options, [&](QueuedWork &work) { work.add_exchange(description, std::move(blocks)); });
        };
        if (are_like(call.inputs, call.inputs[0]) && are_like(call.results, call.inputs[0]))
            return run_stages(call);
        const Tensors none;
        description.add_detail(HANDED_OVER);
        run_stages(Call{call.type, nullptr, none, none})->wait();
        StandIns unused;
        return start_gloo(*use(direct_), unused);
    }

    // Cuts `tensor` into one equal block for each rank, and appends the length of each block to `bytes`. This
    // is for a call that has no splits at all. As with Gloo, such a block need not be a whole number of rows.
    void add_equal_lengths(std::vector<uint64_t> &bytes, const at::Tensor &tensor, const char *role) const
    {
        if (tensor.numel() % size_)
            raise(c10::str("the ", role, " of an all-to-all has ", tensor.numel(), " elements, which are not ", size_,
                           " equal blocks; give its splits"));
        bytes.insert(bytes.end(), size_, tensor.numel() / size_ * tensor.element_size());
    }

    // Appends the length in bytes of each rank's block of `tensor`, which `splits` cuts along its first
    // axis. Without splits, the blocks are equal. `role` names the tensor in error messages.
    void add_block_lengths(std::vector<uint64_t> &bytes, const at::Tensor &tensor, const std::vector<int64_t> &splits,
                           const char *role) const
    {
        if (!tensor.dim())
            raise(c10::str("the ", role, " of an all-to-all is a scalar, so it has no rows to split"));
        const int64_t rows = tensor.size(0), row = rows ? tensor.numel() / rows * tensor.element_size() : 0;
        if (splits.empty() && rows % size_)
            raise(c10::str("the ", role, " of an all-to-all has ", rows, " rows, which are not ", size_,
                           " equal blocks; give its splits"));
        const auto lengths = splits.empty() ? std::vector<int64_t>(size_, rows / size_) : splits;
        const auto is_in_range = [&](int64_t length) { return 0 <= length && length <= rows; };
        if (lengths.size() != size_t(size_) || !std::all_of(lengths.begin(), lengths.end(), is_in_range) ||
            std::accumulate(lengths.begin(), lengths.end(), int64_t(0)) != rows)
            raise(c10::str("the ", role, " of an all-to-all has ", rows, " rows, so its splits must be ", size_,
                           " counts that add up to ", rows, ", and not ", at::IntArrayRef(splits)));
        for (const int64_t length : lengths)
            bytes.push_back(length * row);
    }

    // Whether a broadcast or a reduce has one tensor and a valid root. Any other such call is left to Gloo,
    // which runs it or refuses it.
    template <typename Options> bool has_one_root(const Tensors &tensors, const Options &options) const
    {
        return tensors.size() == 1 && options.rootTensor == 0 && 0 <= options.rootRank && options.rootRank < size_;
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
