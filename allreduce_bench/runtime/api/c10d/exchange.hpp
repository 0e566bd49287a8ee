// The blocks of one all-to-all: their lengths, on which the ranks agree, and their places in memory.
#pragma once

#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

#include "description.hpp"
#include "queue.h"
#include "tensors.hpp"

namespace arb {

// An Exchange prepares the two stages of one all-to-all, each of which enters the queue as a call.
//
// A rank knows only the lengths of the blocks that it sends and receives. Even if these are all equal, the
// other ranks' blocks may be uneven. So in the first stage of every all-to-all, the ranks all-gather a summary
// of their lengths. The second stage moves the data. runtime/api/uneven.py does the same for `Allreduce`.
class Exchange {
public:
    // `bytes` has the length of the block that this rank sends to each rank, and then of the block that it
    // receives from each rank. `inputs` and `outputs` each have a tensor for every block, or one tensor that
    // holds all blocks.
    Exchange(int rank, std::vector<uint64_t> bytes, const Tensors &inputs, const Tensors &outputs)
        : ranks_(bytes.size() / 2), bytes_(std::move(bytes)), summaries_(ranks_)
    {
        for (const at::Tensor &tensor : inputs)
            given_.emplace_back(tensor);
        for (const at::Tensor &tensor : outputs)
            owed_.emplace_back(tensor);
        const auto [shortest, longest] = std::minmax_element(bytes_.begin(), bytes_.end());
        own_ = {*shortest, *longest, 0};
        for (size_t peer = 0; peer < ranks_; peer++)
            own_.checksum += bytes_[peer] * weight(rank, peer) - bytes_[ranks_ + peer] * weight(peer, rank);
    }

    void set_up_first_stage(arb_call &call) { gather(call, &own_, sizeof own_, summaries_.data()); }

    // Sets up `call`, the second stage, from the summaries that the first stage has gathered. If some block is
    // not as long as its receiver expects, the second stage moves no data. It gathers every rank's lengths
    // instead, so that `finish` can name the mistake.
    void set_up_second_stage(arb_call &call)
    {
        Summary all = {own_.shortest, own_.longest, 0};
        for (const Summary &each : summaries_) {
            all.shortest = std::min(all.shortest, each.shortest);
            all.longest = std::max(all.longest, each.longest);
            all.checksum += each.checksum;
        }
        const bool is_even = all.shortest == all.longest;
        call.agreed_count = is_even ? int64_t(all.longest * ranks_ / call.description.itemsize) : -1;
        call.sent_bytes = std::accumulate(bytes_.begin(), bytes_.begin() + ranks_, uint64_t(0));
        if (all.checksum) {
            all_bytes_.resize(ranks_ * bytes_.size());
            gather(call, bytes_.data(), bytes_.size() * sizeof bytes_[0], all_bytes_.data());
        } else if (all.longest && !given_.empty()) { // otherwise the ranks only meet
            call.block = all.longest;
            call.kind = is_even && given_.size() == 1 ? EVEN_BLOCKS : UNEVEN_BLOCKS;
        }
    }

    // Gives the second stage the addresses of the data. An input that overlaps an output is copied.
    void locate(arb_call &call)
    {
        if (call.kind.collective != ALLTOALL)
            return;
        std::vector<arb_block> inputs, outputs;
        for (Vector &vector : owed_)
            outputs.push_back(span_of(vector, [&] { return vector.for_writing(); }));
        for (Vector &vector : given_) {
            inputs.push_back(span_of(vector, [&] { return vector.for_reading(); }));
            if (overlaps_any(inputs.back(), outputs))
                inputs.back() = span_of(vector, [&] { return vector.for_reading(/*must_copy=*/true); });
        }
        call.input = reinterpret_cast<void *>(inputs[0].address);
        call.output = reinterpret_cast<void *>(outputs[0].address);
        add_blocks(inputs);
        add_blocks(outputs);
        call.blocks = blocks_.data();
    }

    // Ends the second stage. Returns an error message if a block is not as long as its receiver expects, and
    // otherwise "".
    std::string finish(const arb_description &description)
    {
        for (Vector &vector : owed_)
            vector.unpack();
        for (size_t sender = 0; sender < ranks_ && !all_bytes_.empty(); sender++) {
            for (size_t receiver = 0; receiver < ranks_; receiver++) {
                const uint64_t sent = all_bytes_[sender * bytes_.size() + receiver];
                const uint64_t expected = all_bytes_[receiver * bytes_.size() + ranks_ + sender];
                if (sent != expected)
                    return c10::str("the ranks' splits do not fit together: in this all-to-all, rank ", sender,
                                    " sends ", sent / description.itemsize, " ", description.type, " to rank ",
                                    receiver, ", which expects ", expected / description.itemsize);
            }
        }
        return "";
    }

private:
    struct Summary {
        uint64_t shortest, longest; // of the rank's blocks, in bytes
        uint64_t checksum;          // sums to 0 over all ranks if each block is as long as its receiver expects
    };

    // Returns the factor by which the block from `sender` to `receiver` counts in the checksum. The factor is
    // odd and looks random, and both ranks compute the same one.
    uint64_t weight(uint64_t sender, uint64_t receiver) const
    {
        const uint64_t spread = (sender * ranks_ + receiver + 1) * 0x9e3779b97f4a7c15u;
        return (spread ^ spread >> 32) * 0x2545f4914f6cdd1du | 1;
    }

    static void gather(arb_call &call, void *own, size_t bytes, void *all)
    {
        call.kind = GATHER_BYTES;
        call.block = bytes;
        call.input = own;
        call.output = all;
    }

    // Returns the address and the length of `vector`. The function `address` is not called for an empty tensor,
    // which may have no memory.
    template <typename Address> static arb_block span_of(const Vector &vector, Address address)
    {
        const size_t bytes = vector.bytes();
        return {bytes ? reinterpret_cast<uintptr_t>(address()) : 0, bytes};
    }

    static bool overlaps_any(const arb_block &span, const std::vector<arb_block> &others)
    {
        return std::any_of(others.begin(), others.end(), [&](const arb_block &other) {
            return span.address < other.address + other.bytes && other.address < span.address + span.bytes;
        });
    }

    // Appends one block for each rank to `blocks_`. `spans` has either a span of memory for each block, or a
    // single span in which the blocks lie end to end.
    void add_blocks(const std::vector<arb_block> &spans)
    {
        uintptr_t next = spans[0].address;
        for (size_t peer = 0; peer < ranks_; peer++) {
            const uint64_t bytes = bytes_[blocks_.size()];
            blocks_.push_back({spans.size() == 1 ? next : spans[peer].address, bytes});
            next += bytes;
        }
    }

    const size_t ranks_;
    std::vector<uint64_t> bytes_;
    std::vector<uint64_t> all_bytes_; // every rank's `bytes_`, but only after a mistake
    std::vector<Vector> given_, owed_;
    Summary own_;
    std::vector<Summary> summaries_;
    std::vector<arb_block> blocks_;
};

} // namespace arb
