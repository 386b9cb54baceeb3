# What the engine's folder needs beyond its programs, by toolchain.

# For the Python bindings, where the programs are linked statically.
if (DSPARK_BINDINGS_LIBRARY AND TARGET llama-server)
    add_library(dspark-bindings SHARED $<TARGET_OBJECTS:llama>)
    set_target_properties(dspark-bindings PROPERTIES OUTPUT_NAME llama LINKER_LANGUAGE CXX)
    target_link_libraries(dspark-bindings PRIVATE ggml)
    add_dependencies(llama-server dspark-bindings)
endif()

# Windows has no C++ runtime for MinGW's programs.
if (MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    get_filename_component(compiler_folder ${CMAKE_CXX_COMPILER} DIRECTORY)
    foreach (name libstdc++-6.dll libgcc_s_seh-1.dll libwinpthread-1.dll)
        execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=${name} OUTPUT_VARIABLE told OUTPUT_STRIP_TRAILING_WHITESPACE)
        foreach (library "${compiler_folder}/${name}" "${told}")
            if (IS_ABSOLUTE "${library}" AND EXISTS "${library}")
                file(COPY "${library}" DESTINATION ${CMAKE_BINARY_DIR}/bin)
            endif()
        endforeach()
    endforeach()
endif()
