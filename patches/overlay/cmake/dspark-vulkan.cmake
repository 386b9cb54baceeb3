# Our shaders. They stay out of vulkan-shaders-gen, where an edit would compile all of upstream's again.
set(dspark_gpu ${CMAKE_CURRENT_SOURCE_DIR}/../dspark-gpu)
file(GLOB_RECURSE dspark_includes ${dspark_gpu}/*.inc)

# Appends the shader's entry to dspark_table.
function(dspark_shader kernel name)
    add_custom_command(
        OUTPUT  ${CMAKE_CURRENT_BINARY_DIR}/${name}.inc
        COMMAND ${Vulkan_GLSLC_EXECUTABLE} -fshader-stage=compute --target-env=vulkan1.2 -O -mfmt=c
                -DKERNEL_${kernel} ${ARGN} ${dspark_gpu}/kernel.comp -o ${name}.inc
        DEPENDS ${dspark_gpu}/kernel.comp ${dspark_includes}
        VERBATIM)
    target_sources(ggml-vulkan PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.inc)
    set(dspark_table "${dspark_table}{ \"${name}\",\n#include \"${name}.inc\"\n}," PARENT_SCOPE)
endfunction()

set(dspark_table "")
foreach (kernel quantize matvec matmul expand rows attend merge candidates pick)  # as in launch.h
    string(APPEND dspark_table "{")
    dspark_shader(${kernel} dspark_${kernel})
    if (GGML_VULKAN_INTEGER_DOT_GLSLC_SUPPORT)
        dspark_shader(${kernel} dspark_${kernel}_dot -DINTEGER_DOT)
    endif()
    string(APPEND dspark_table "},\n")
endforeach()
file(CONFIGURE OUTPUT dspark-shaders.inc CONTENT "const shader SHADERS[][2] = {\n${dspark_table}};\n" @ONLY)

target_sources(ggml-vulkan PRIVATE dspark-vulkan.cpp ${dspark_gpu}/launch.cpp)
