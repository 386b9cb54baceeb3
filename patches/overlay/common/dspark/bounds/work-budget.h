// Counts the work that a request causes, and refuses it past a limit. Unlike a clock, it gives the same answer anywhere.
#pragma once

#include <cstddef>
#include <stdexcept>

namespace dspark {

class work_budget {
  public:
    work_budget(size_t limit, const char * refusal) : left(limit), refusal(refusal) {}

    void spend(size_t amount) {
        if (amount > left) {
            throw std::invalid_argument(refusal);
        }
        left -= amount;
    }

  private:
    size_t       left;
    const char * refusal;
};

}  // namespace dspark
