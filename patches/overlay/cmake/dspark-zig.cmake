# CMake's rules for building with Zig, whose one program is also the archiver.
foreach (language C CXX)
    set(CMAKE_${language}_ARCHIVE_CREATE "<CMAKE_AR> ar qcs <TARGET> <OBJECTS>")
    set(CMAKE_${language}_ARCHIVE_APPEND "<CMAKE_AR> ar qs <TARGET> <OBJECTS>")
    set(CMAKE_${language}_ARCHIVE_FINISH "<CMAKE_AR> ranlib <TARGET>")
    # at -O0 Zig adds checks, and at any level debug information
    string(APPEND CMAKE_${language}_FLAGS_INIT " -fno-sanitize=undefined -g0")
endforeach()
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
