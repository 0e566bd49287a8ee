// Completes a group's futures, which runs the user's callbacks on them.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>

namespace arb {

// Futures complete one at a time and in the order of their calls, since a callback may make
// collective calls of its own, and all ranks must number those alike. The threads that do this run
// no calls otherwise, so a callback that blocks never holds up the queue.
//
// A callback may also wait for a later future. So if one has been busy for PATIENCE, other than in
// a wait for one of our calls, a second thread goes on with the later futures.
class Completions {
public:
    static inline thread_local Completions *running_here = nullptr; // set within a callback

    // Within this scope, the current thread waits for one of our calls.
    class Waiting {
    public:
        Waiting() { change(+1); }
        ~Waiting() { change(-1); }

    private:
        static void change(int by)
        {
            if (Completions *owner = running_here) {
                const std::lock_guard<std::mutex> lock(owner->mutex_);
                owner->waiting_ += by;
                owner->busy_since_ = Clock::now();
            }
        }
    };

    // Has `complete` run once the call of this number has ended, and all before it are complete.
    // Returns false if that is so already: the caller must then run `complete` itself.
    bool add(uint64_t number, bool has_ended, std::function<void()> complete)
    {
        const std::lock_guard<std::mutex> lock(mutex_);
        if (has_ended && (is_stopped_ || (pending_.empty() && !running_)))
            return false;
        pending_[number] = {has_ended, std::move(complete)};
        if (has_ended)
            changed_.notify_one();
        return true;
    }

    void mark_ended(uint64_t number)
    {
        const std::lock_guard<std::mutex> lock(mutex_);
        if (const auto found = pending_.find(number); found != pending_.end()) {
            found->second.has_ended = true;
            changed_.notify_one();
        }
    }

    // The loop of a thread. It returns after `stop`, once no future is left.
    void run()
    {
        std::unique_lock<std::mutex> lock(mutex_);
        while (!is_stopped_ || !pending_.empty()) {
            const bool has_work = !pending_.empty() && pending_.begin()->second.has_ended;
            const bool is_held_up = !waiting_ && Clock::now() - busy_since_ >= PATIENCE;
            if (!has_work)
                changed_.wait(lock);
            else if (running_ && !is_held_up)
                changed_.wait_for(lock, PATIENCE / 10);
            else
                complete_first(lock);
        }
        changed_.notify_all();
    }

    void stop()
    {
        const std::lock_guard<std::mutex> lock(mutex_);
        is_stopped_ = true;
        changed_.notify_all();
    }

private:
    using Clock = std::chrono::steady_clock;
    static constexpr std::chrono::milliseconds PATIENCE{1000};

    struct Pending {
        bool has_ended;
        std::function<void()> complete;
    };

    void complete_first(std::unique_lock<std::mutex> &lock)
    {
        std::function<void()> complete = std::move(pending_.begin()->second.complete);
        pending_.erase(pending_.begin());
        running_++;
        busy_since_ = Clock::now();
        if (!pending_.empty())
            changed_.notify_one(); // the other thread watches whether this one is held up
        lock.unlock();
        running_here = this;
        complete();
        complete = nullptr; // which may free tensors, and so take the GIL
        running_here = nullptr;
        lock.lock();
        running_--;
    }

    std::mutex mutex_;
    std::condition_variable changed_;
    std::map<uint64_t, Pending> pending_; // by the number of the call
    int running_ = 0, waiting_ = 0;       // callbacks, and those of them that wait for our calls
    Clock::time_point busy_since_;
    bool is_stopped_ = false;
};

} // namespace arb
