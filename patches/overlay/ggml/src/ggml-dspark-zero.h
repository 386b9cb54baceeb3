// Zeroes memory without touching it, so that a KV cache costs time and memory only as it fills.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __linux__
#    include <sys/mman.h>
#    include <unistd.h>
#endif

// For memory from malloc and its kin alone. False if the caller has to zero it.
inline bool ggml_dspark_zero_lazily([[maybe_unused]] void * data, [[maybe_unused]] size_t size) {
#ifdef __linux__
    constexpr size_t WORTHWHILE = 8 << 20;
    if (size < WORTHWHILE) {
        return false;
    }
    const size_t page  = sysconf(_SC_PAGESIZE);
    const size_t head  = -reinterpret_cast<uintptr_t>(data) % page;
    const size_t tail  = (size - head) % page;
    char * const bytes = static_cast<char *>(data);

    std::memset(bytes, 0, head);
    std::memset(bytes + size - tail, 0, tail);
    return madvise(bytes + head, size - head - tail, MADV_DONTNEED) == 0;
#else
    return false;
#endif
}
