// Zeroes memory without touching it, so that a KV cache costs time and memory only as it fills.
#include "ggml-dspark.h"

#include <cstdint>
#include <cstring>

#ifdef _WIN32
#    include <windows.h>
#else
#    include <sys/mman.h>
#endif

// Gives whole pages back to the system, which supplies zeros when they are next touched.
static bool renew_pages(void * pages, size_t size) {
#if defined(_WIN32)
    if (!VirtualFree(pages, size, MEM_DECOMMIT)) {
        return false;
    }
    GGML_ASSERT(VirtualAlloc(pages, size, MEM_COMMIT, PAGE_READWRITE) && "out of memory");
    return true;
#elif defined(__linux__)
    return madvise(pages, size, MADV_DONTNEED) == 0;
#else
    // Only Linux's MADV_DONTNEED promises zeros.
    return mmap(pages, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0) != MAP_FAILED;
#endif
}

bool ggml_dspark_zero_lazily(void * data, size_t size) {
    constexpr size_t WORTHWHILE = 8 << 20;
    constexpr size_t PAGE       = 64 << 10;  // a multiple of every system's
    if (size < WORTHWHILE) {
        return false;
    }
    const size_t head  = (PAGE - reinterpret_cast<uintptr_t>(data) % PAGE) % PAGE;
    const size_t tail  = (size - head) % PAGE;
    char * const bytes = static_cast<char *>(data);

    std::memset(bytes, 0, head);
    std::memset(bytes + size - tail, 0, tail);
    return renew_pages(bytes + head, size - head - tail);
}
