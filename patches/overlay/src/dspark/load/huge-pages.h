// A step reads every weight once. In pages of 4 kB, finding their addresses takes a noticeable part of that time.
#pragma once

#include <cstddef>

#ifdef __linux__
#    include <sys/mman.h>
#    include <unistd.h>
#endif

namespace dspark {

// Reads part of a mapped file, into huge pages where its file system has them. False if the caller has to read it.
// POSIX_MADV_WILLNEED would fill the page cache with small pages, which then stay.
inline bool read_into_huge_pages([[maybe_unused]] void * mapping,
                                 [[maybe_unused]] size_t begin,
                                 [[maybe_unused]] size_t end) {
#if defined(MADV_HUGEPAGE) && defined(MADV_POPULATE_READ)
    begin -= begin % sysconf(_SC_PAGESIZE);
    char * const start = static_cast<char *>(mapping) + begin;
    madvise(start, end - begin, MADV_HUGEPAGE);
    return madvise(start, end - begin, MADV_POPULATE_READ) == 0;
#else
    return false;
#endif
}

}  // namespace dspark
