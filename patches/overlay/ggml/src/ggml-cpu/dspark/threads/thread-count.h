// Finds the fastest number of threads for one kind of graph, from the times of the graphs that run anyway.
#pragma once

#include <algorithm>

namespace dspark {

// Now and then one graph runs with a neighbouring count, and is compared with the graph before it.
class thread_count {
  public:
    thread_count(int least, int most, int first) : least(least), most(most), best(first) {}

    bool is_trial() const { return until_trial <= 0; }

    int next() const { return is_trial() ? rival() : best; }

    // `cost` is the time for a unit of work.
    void record(int n_threads, double cost) {
        if (n_threads == best) {
            best_cost = cost;
            --until_trial;
            return;
        }
        const double loss = cost / best_cost - 1;
        direction         = n_threads > best ? 1 : -1;
        if (loss < -MARGIN) {
            until_trial = 1;
            if (++n_wins == WINS_NEEDED) {
                best   = n_threads;
                n_wins = 0;
            }
            return;
        }
        n_wins      = 0;
        direction   = -direction;
        until_trial = static_cast<int>(std::clamp<double>(loss / TRIAL_SHARE, SHORTEST_PAUSE, LONGEST_PAUSE));
    }

  private:
    static constexpr double MARGIN         = 0.02;
    static constexpr int    WINS_NEEDED    = 3;      // in a row, since one graph's time is noisy
    static constexpr double TRIAL_SHARE    = 0.005;  // of the time, which trials that lose may waste
    static constexpr int    SHORTEST_PAUSE = 6;      // in graphs
    static constexpr int    LONGEST_PAUSE  = 200;

    int    least, most, best;
    int    direction   = -1;
    int    until_trial = SHORTEST_PAUSE;
    int    n_wins      = 0;
    double best_cost   = 0;

    int rival() const {
        const int step  = direction * std::max(1, most / 4);
        const int ahead = std::clamp(best + step, least, most);
        return ahead != best ? ahead : std::clamp(best - step, least, most);
    }
};

}  // namespace dspark
