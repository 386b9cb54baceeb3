// A ggml device that takes exactly the operations that Metal takes on an M1, and computes them on the CPU. It writes each
// one to the file that STAND_IN_LOG names. The test cuts metal-rules.inc from the pinned backend's source.
#include "ggml-backend-impl.h"
#include "ggml-cpu.h"
#include "ggml-impl.h"
#include "ggml-metal-device.h"
#include "ggml-metal-impl.h"

#include <cstdlib>
#include <fstream>
#include <set>
#include <string>

struct ggml_metal_device {
    ggml_metal_device_props props;
};

#include "metal-rules.inc"

static ggml_backend_reg         registry;
static ggml_backend_device      device;
static ggml_backend_buffer_type memory;

static bool supports(ggml_backend_dev_t, const ggml_tensor * op) {
    ggml_metal_device m1                = {};
    m1.props.has_simdgroup_mm           = true;
    m1.props.has_simdgroup_reduction    = true;
    m1.props.has_bfloat                 = true;
    m1.props.max_theadgroup_memory_size = 32768;
    return ggml_metal_device_supports_op(&m1, op);
}

static ggml_status compute(ggml_backend_t backend, ggml_cgraph * graph) {
    static std::set<std::string> seen;
    for (int i = 0; i < graph->n_nodes; i++) {
        const ggml_tensor * node = graph->nodes[i];
        if (!ggml_op_is_empty(node->op)) {
            const std::string line = std::string(ggml_op_desc(node)) + " " + ggml_type_name(node->src[0]->type);
            if (seen.insert(line).second) {
                std::ofstream(std::getenv("STAND_IN_LOG"), std::ios::app) << line << "\n";
            }
        }
    }
    return ggml_backend_graph_compute(static_cast<ggml_backend_t>(backend->context), graph);
}

static ggml_backend_t make_backend(ggml_backend_dev_t, const char *) {
    static ggml_guid guid = { 'M', 'T', 'L' };
    ggml_backend_t   cpu  = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(cpu, 1);

    auto * backend          = new ggml_backend{ &guid, {}, &device, cpu };
    backend->iface.get_name = [](ggml_backend_t) {
        return "MTL0";
    };
    backend->iface.free = [](ggml_backend_t own) {
        ggml_backend_free(static_cast<ggml_backend_t>(own->context));
        delete own;
    };
    backend->iface.graph_compute = compute;
    return backend;
}

extern "C" ggml_backend_reg_t ggml_backend_init() {
    memory.device         = &device;
    memory.iface.get_name = [](ggml_backend_buffer_type_t) {
        return "MTL0";
    };
    memory.iface.get_alignment = [](ggml_backend_buffer_type_t) {
        return size_t(64);
    };
    memory.iface.alloc_buffer = [](ggml_backend_buffer_type_t, size_t size) {
        ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
        buffer->buft                 = &memory;
        return buffer;
    };

    device.reg            = &registry;
    device.iface.get_name = [](ggml_backend_dev_t) {
        return "MTL0";
    };
    device.iface.get_description = device.iface.get_name;
    device.iface.get_memory      = [](ggml_backend_dev_t, size_t * free, size_t * total) {
        *free = *total = size_t(8) << 30;
    };
    device.iface.get_type = [](ggml_backend_dev_t) {
        return GGML_BACKEND_DEVICE_TYPE_GPU;
    };
    device.iface.get_props = [](ggml_backend_dev_t, ggml_backend_dev_props * props) {
        props->name = props->description = "MTL0";
        props->type                      = GGML_BACKEND_DEVICE_TYPE_GPU;
    };
    device.iface.init_backend    = make_backend;
    device.iface.get_buffer_type = [](ggml_backend_dev_t) {
        return &memory;
    };
    device.iface.supports_op   = supports;
    device.iface.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
        return type == &memory;
    };

    registry.api_version    = GGML_BACKEND_API_VERSION;
    registry.iface.get_name = [](ggml_backend_reg_t) {
        return "MTL";
    };
    registry.iface.get_device_count = [](ggml_backend_reg_t) {
        return size_t(1);
    };
    registry.iface.get_device = [](ggml_backend_reg_t, size_t) {
        return &device;
    };
    return &registry;
}
