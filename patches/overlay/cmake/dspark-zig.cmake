# CMake's rules for building with Zig, whose one program is also the archiver and the resource compiler.
foreach (language C CXX)
    set(CMAKE_${language}_ARCHIVE_CREATE "<CMAKE_AR> ar qcs <TARGET> <OBJECTS>")
    set(CMAKE_${language}_ARCHIVE_APPEND "<CMAKE_AR> ar qs <TARGET> <OBJECTS>")
    set(CMAKE_${language}_ARCHIVE_FINISH "<CMAKE_AR> ranlib <TARGET>")
    # at -O0 Zig adds checks, and at any level debug information
    string(APPEND CMAKE_${language}_FLAGS_INIT " -fno-sanitize=undefined -g0")
endforeach()
# Windows' programs need their manifest for paths outside ASCII. CMake writes the script that names it in UTF-8.
set(CMAKE_RC_COMPILE_OBJECT "<CMAKE_RC_COMPILER> rc /:auto-includes none /c 65001 /fo <OBJECT> -- <SOURCE>")
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
