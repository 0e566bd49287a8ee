// torch's Work for a call in the C core's queue, and for a send or a receive that Gloo carries.
#pragma once

#include <Python.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <chrono>
#include <functional>
#include <mutex>

#include "completions.hpp"
#include "description.hpp"
#include "exchange.hpp"
#include "queue.h"
#include "tensors.hpp"

namespace arb {

using Milliseconds = std::chrono::milliseconds;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

inline unsigned long main_thread; // the only one on which Python runs signal handlers

[[noreturn]] inline void raise(const std::string &message)
{
    C10_THROW_ERROR(DistBackendError, "arb: " + message);
}

inline void refuse_if_forked(const arb_queue *queue)
{
    if (arb_is_forked(queue))
        raise("this process group belongs to the parent of this process, so a forked child cannot "
              "use it; make a new group in the child");
}

// Within this scope the thread does not hold the GIL, which the communicator's threads may need.
class WithoutGil {
public:
    WithoutGil() : state_(Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr) {}
    ~WithoutGil() noexcept(false) // at exit, Python ends a daemon thread here by unwinding it
    {
        if (state_)
            PyEval_RestoreThread(state_);
    }

private:
    PyThreadState *state_;
};

// Runs Python's pending signal handlers, and throws what they raise.
inline void handle_signals()
{
    if (PyThread_get_thread_ident() != main_thread || !Py_IsInitialized())
        return;
    pybind11::gil_scoped_acquire gil;
    if (PyErr_CheckSignals())
        throw pybind11::error_already_set();
}

// A Work that consists of one or more calls in the queue. It keeps itself alive until they end.
class QueuedWork : public c10d::Work {
public:
    QueuedWork(arb_queue *queue, std::shared_ptr<Completions> completions, int rank, c10d::OpType type,
               const char *title, const Tensors &inputs, Tensors results)
        : Work(rank, type, title, inputs), queue_(queue), completions_(std::move(completions)),
          results_(std::move(results))
    {
        arb_retain(queue);
    }

    ~QueuedWork() override { arb_release(queue_); }

    // Adds a call that our plans run. Without `outputs`, it works in place.
    void add(const arb_description &description, arb_plan_kind kind, at::TensorList inputs,
             at::TensorList outputs = {})
    {
        Part &part = new_part(description);
        part.kind = kind;
        part.given = Vector(inputs);
        part.owed = Vector(outputs);
        part.block = part.owed.empty() ? part.given.bytes() : std::min(part.given.bytes(), part.owed.bytes());
        if (part.block) { // otherwise the ranks only meet
            part.before = prepare;
            part.after = unpack;
        }
    }

    // Adds a call in which the ranks only meet, to compare `description`. Then it runs any `action`.
    void add_meeting(const arb_description &description, std::function<void()> action = nullptr)
    {
        Part &part = new_part(description);
        if (action) {
            action_ = std::move(action);
            part.after = act;
            part.on_server = true;
        }
    }

    // Adds a broadcast or a reduce, which works in place on `tensors`. `is_read` and `is_written` say how this
    // rank uses the tensors. The root of a broadcast, for example, only reads them.
    void add_rooted(const arb_description &description, arb_plan_kind kind, at::TensorList tensors, bool is_read,
                    bool is_written)
    {
        kind.root = description.root;
        add(description, kind, tensors);
        parts_.back().is_read = is_read;
        if (!is_written)
            parts_.back().after = nullptr;
    }

    // Adds the two stages of an all-to-all, as this Work's only call.
    void add_exchange(const arb_description &description, std::unique_ptr<Exchange> exchange)
    {
        exchange_ = std::move(exchange);
        Part &first = new_part(description);
        first.stage = ARB_FIRST_STAGE;
        first.after = agree_on_blocks;
        exchange_->set_up_first_stage(first);
        Part &second = new_part(description);
        second.stage = ARB_SECOND_STAGE;
        second.before = locate_blocks;
        second.after = finish_exchange;
    }

    // Puts the calls into the queue. A `timeout` above zero replaces the group's.
    void submit(bool is_async, Milliseconds timeout)
    {
        refuse_if_forked(queue_);
        for (Part &part : parts_) {
            if (part.stage == ARB_SECOND_STAGE)
                part.number = parts_.front().number;
            part.timeout = timeout.count() > 0 ? timeout.count() / 1e3 : 0;
            c10::raw::intrusive_ptr::incref(this); // until `end`
            if (arb_submit(&part, !is_async) != ARB_OK) {
                c10::raw::intrusive_ptr::decref(this);
                raise(std::string("this group cannot be used any more: ") + arb_failure(queue_));
            }
        }
        if (!is_async)
            wait(Milliseconds::zero());
    }

    bool isCompleted() override { return arb_outcome(&parts_.back()) != ARB_PAUSED; }
    bool isSuccess() const override { return !exception(); }
    uint64_t getSequencenumber() const override { return parts_.back().number; }

    std::exception_ptr exception() const override
    {
        if (arb_outcome(&parts_.back()) == ARB_PAUSED)
            return nullptr;
        return const_cast<QueuedWork *>(this)->settle();
    }

    Tensors result() override
    {
        wait(Milliseconds::zero());
        return results_;
    }

    // A timeout or a signal ends only the wait. The call goes on, and may be awaited again.
    bool wait(Milliseconds timeout) override
    {
        if (!isCompleted())
            await_last_part(timeout);
        was_awaited_.store(true, std::memory_order_relaxed);
        if (has_future_.load(std::memory_order_acquire))
            await_future();
        if (const std::exception_ptr error = settle())
            std::rethrow_exception(error);
        synchronize();
        return true;
    }

    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override
    {
        // A callback that waited for this future would hold up the thread that completes it.
        const bool is_in_callback = Completions::running_here == completions_.get();
        if (is_in_callback && !isCompleted())
            await_last_part(Milliseconds::zero());
        std::unique_lock<std::mutex> lock(settling_);
        if (future_)
            return future_;
        const auto future = future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
        const auto self = c10::intrusive_ptr<QueuedWork>::unsafe_reclaim_from_nonowning(this);
        has_future_.store(true, std::memory_order_release);
        // After a wait the future must be complete at once, as Gloo's is: DDP reads its value.
        const bool is_due_now = is_in_callback || was_awaited_.load(std::memory_order_relaxed);
        const bool is_left_to_them =
            !is_due_now && completions_->add(getSequencenumber(), isCompleted(), [self] { self->complete(); });
        lock.unlock();
        if (is_left_to_them)
            arb_hurry(queue_);
        else
            complete();
        return future;
    }

private:
    struct Part : arb_call {
        QueuedWork *work;
        Vector given, owed;
        bool is_read = true; // false if the call only writes `given`
    };

    Part &new_part(const arb_description &description)
    {
        Part &part = parts_.emplace_back();
        part.work = this;
        part.queue = queue_;
        part.description = description;
        part.ended = end;
        part.outcome = ARB_PAUSED;
        return part;
    }

    void await_last_part(Milliseconds timeout)
    {
        const WithoutGil unlocked;
        const Completions::Waiting waiting;
        const bool is_limited = timeout.count() > 0;
        const auto began = is_limited ? Clock::now() : Clock::time_point();
        try {
            while (arb_wait(&parts_.back()) == ARB_PAUSED) {
                handle_signals();
                if (is_limited && Clock::now() - began >= timeout)
                    raise("the wait reached its timeout of " + std::to_string(timeout.count()) +
                          " ms; the call goes on, and you may wait for it again");
            }
        } catch (...) {
            arb_hurry(queue_);
            throw;
        }
        if (!isCompleted())
            refuse_if_forked(queue_);
    }

    // Whoever has waited for a call may read its future's value. But a callback must not wait here,
    // since its own thread may be the one that completes the future.
    void await_future()
    {
        if (future_->completed() || Completions::running_here)
            return;
        refuse_if_forked(queue_);
        const WithoutGil unlocked;
        future_->wait();
    }

    // Runs `step`. C is on the stack, so an exception is kept for the waiter.
    template <typename Step> bool attempt(Step step) noexcept
    {
        try {
            step();
            return true;
        } catch (...) {
            if (!own_error_)
                own_error_ = std::current_exception();
            return false;
        }
    }

    // An earlier call may still be writing the tensors, so they are read only when the turn comes.
    static int prepare(arb_call *call)
    {
        Part &part = *static_cast<Part *>(call);
        return !part.work->attempt([&] {
            char *input = part.is_read ? part.given.for_reading() : part.given.for_writing();
            char *output = part.owed.empty() ? input : part.owed.for_writing();
            if (!part.owed.empty() && part.work->clashes(part, input, output))
                input = part.given.for_reading(/*must_copy=*/true);
            part.input = input;
            part.output = output;
        });
    }

    // Whether input and output overlap, other than by the shorter being this rank's block.
    bool clashes(const Part &part, const char *input, const char *output) const
    {
        const bool gathers = part.kind.collective == ALLGATHER;
        const auto block = reinterpret_cast<intptr_t>(gathers ? input : output);
        const auto whole = reinterpret_cast<intptr_t>(gathers ? output : input);
        const auto size = intptr_t(part.block), all = intptr_t((gathers ? part.owed : part.given).bytes());
        const intptr_t offset = block - whole;
        return -size < offset && offset < all && offset != size * rank_;
    }

    static void unpack(arb_call *call)
    {
        Part &part = *static_cast<Part *>(call);
        part.work->attempt([&] { (part.owed.empty() ? part.given : part.owed).unpack(); });
    }

    static void agree_on_blocks(arb_call *call)
    {
        QueuedWork &work = *static_cast<Part *>(call)->work;
        work.attempt([&] { work.exchange_->set_up_second_stage(work.parts_.back()); });
    }

    static int locate_blocks(arb_call *call)
    {
        QueuedWork &work = *static_cast<Part *>(call)->work;
        return !work.attempt([&] { work.exchange_->locate(*call); });
    }

    static void finish_exchange(arb_call *call)
    {
        QueuedWork &work = *static_cast<Part *>(call)->work;
        work.attempt([&] {
            if (const std::string mistake = work.exchange_->finish(call->description); !mistake.empty())
                raise(mistake);
        });
    }

    static void act(arb_call *call)
    {
        QueuedWork &work = *static_cast<Part *>(call)->work;
        work.attempt(work.action_);
    }

    static void end(arb_call *call)
    {
        Part &part = *static_cast<Part *>(call);
        const auto work = c10::intrusive_ptr<QueuedWork>::reclaim(part.work);
        part.given.release();
        part.owed.release();
        if (&part != &work->parts_.back())
            return;
        work->action_ = nullptr;
        work->exchange_.reset();
        work->settle();
        const std::lock_guard<std::mutex> lock(work->settling_);
        if (work->future_)
            work->completions_->mark_ended(part.number);
    }

    // Once the calls have ended, tells torch's profiler so, and returns their error if any.
    std::exception_ptr settle()
    {
        if (is_settled_.load(std::memory_order_acquire))
            return error_;
        const std::lock_guard<std::mutex> lock(settling_);
        if (!is_settled_) {
            if (!own_error_ && arb_outcome(&parts_.back()) != ARB_OK)
                attempt([&] { raise(arb_failure(queue_)); });
            finish(error_ = own_error_);
            is_settled_.store(true, std::memory_order_release);
        }
        return error_;
    }

    void complete()
    {
        if (const std::exception_ptr error = settle())
            future_->setError(error);
        else
            future_->markCompleted(c10::IValue(results_));
    }

    using Clock = std::chrono::steady_clock;

    arb_queue *const queue_;
    const std::shared_ptr<Completions> completions_;
    c10::SmallVector<Part, 1> parts_; // none is added once they are in the queue
    std::function<void()> action_;
    std::unique_ptr<Exchange> exchange_;
    const Tensors results_;
    std::exception_ptr own_error_; // written only by the thread that has the turn

    std::atomic<bool> was_awaited_ = false, has_future_ = false;

    std::mutex settling_; // guards the rest
    std::atomic<bool> is_settled_ = false;
    std::exception_ptr error_;
    c10::intrusive_ptr<c10::ivalue::Future> future_;
};

// A send or a receive that Gloo carries, under our name in the profiler.
class Message : public c10d::Work {
public:
    Message(int rank, c10d::OpType type, const char *title, const Tensors &tensors, WorkPtr gloos)
        : Work(rank, type, title, tensors), gloos_(std::move(gloos))
    {
    }

    int sourceRank() const override { return gloos_->sourceRank(); }
    void abort() override { gloos_->abort(); }

    bool wait(Milliseconds timeout) override
    {
        try {
            const bool is_done = gloos_->wait(timeout);
            finish();
            synchronize();
            return is_done;
        } catch (...) {
            finish(std::current_exception());
            throw;
        }
    }

private:
    const WorkPtr gloos_;
};

} // namespace arb
