// Which of a model's pages are read at the start, and how.
#include "dspark/hooks.h"
#include "llama-model-loader.h"

#ifdef __linux__
#    include <sys/mman.h>
#    include <unistd.h>
#endif

namespace dspark::hooks {

// A step reads every weight once. In pages of 4 kB, finding their addresses takes a noticeable part of that time.
// POSIX_MADV_WILLNEED would fill the page cache with small pages, which then stay.
bool read_into_huge_pages([[maybe_unused]] void * mapping, [[maybe_unused]] size_t begin, [[maybe_unused]] size_t end) {
#if defined(MADV_HUGEPAGE) && defined(MADV_POPULATE_READ)
    begin -= begin % sysconf(_SC_PAGESIZE);
    char * const start = static_cast<char *>(mapping) + begin;
    madvise(start, end - begin, MADV_HUGEPAGE);
    return madvise(start, end - begin, MADV_POPULATE_READ) == 0;
#else
    return false;
#endif
}

int token_embedding_flags(const llama_model_loader & loader) {
    return loader.get_tensor_meta("output.weight") ? llama_model_loader::TENSOR_READ_LAZY : 0;
}

}  // namespace dspark::hooks
