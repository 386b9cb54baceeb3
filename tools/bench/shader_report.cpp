// Compiles a compute shader on the first Vulkan device, and prints the driver's statistics and assembly. Runs nothing.
//
//     shader_report [SPECIALIZATION CONSTANT]... < SHADER.spv
#include <vulkan/vulkan.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#define CHECK(call)                                                      \
    if (const VkResult result = call; result < 0) {                      \
        fprintf(stderr, "%s failed with %d\n", #call, int(result));      \
        exit(1);                                                         \
    }
#define EXTENSION(name) reinterpret_cast<PFN_##name>(vkGetDeviceProcAddr(device, #name))

static VkDevice open_device() {
    VkApplicationInfo application = { VK_STRUCTURE_TYPE_APPLICATION_INFO };
    application.apiVersion        = VK_API_VERSION_1_3;
    VkInstanceCreateInfo wanted   = { VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, nullptr, 0, &application };
    VkInstance           instance;
    CHECK(vkCreateInstance(&wanted, nullptr, &instance));

    uint32_t         count = 1;
    VkPhysicalDevice chip;
    CHECK(vkEnumeratePhysicalDevices(instance, &count, &chip));

    const char *       extension = VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME;
    VkDeviceCreateInfo settings  = { VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO };
    settings.enabledExtensionCount   = 1;
    settings.ppEnabledExtensionNames = &extension;
    VkDevice device;
    CHECK(vkCreateDevice(chip, &settings, nullptr, &device));
    return device;
}

// Enough for any of our shaders and of stock's products.
static VkPipelineLayout any_layout(VkDevice device) {
    std::vector<VkDescriptorSetLayoutBinding> buffers;
    for (uint32_t index = 0; index < 12; ++index) {
        buffers.push_back({ index, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT });
    }
    VkDescriptorSetLayoutCreateInfo bindings = { VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO, nullptr, 0,
                                                 uint32_t(buffers.size()), buffers.data() };
    VkDescriptorSetLayout           set;
    CHECK(vkCreateDescriptorSetLayout(device, &bindings, nullptr, &set));

    VkPushConstantRange        arguments = { VK_SHADER_STAGE_COMPUTE_BIT, 0, 128 };
    VkPipelineLayoutCreateInfo parts = { VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO, nullptr, 0, 1, &set, 1, &arguments };
    VkPipelineLayout           layout;
    CHECK(vkCreatePipelineLayout(device, &parts, nullptr, &layout));
    return layout;
}

static VkPipeline compile(VkDevice device, const std::vector<uint32_t> & constants) {
    std::vector<uint32_t> code;
    for (uint32_t word; fread(&word, 4, 1, stdin) == 1;) {
        code.push_back(word);
    }
    VkShaderModuleCreateInfo source = { VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, nullptr, 0, 4 * code.size(), code.data() };
    VkShaderModule           shader;
    CHECK(vkCreateShaderModule(device, &source, nullptr, &shader));

    std::vector<VkSpecializationMapEntry> entries;
    for (uint32_t index = 0; index < constants.size(); ++index) {
        entries.push_back({ index, 4 * index, 4 });
    }
    VkSpecializationInfo        values = { uint32_t(entries.size()), entries.data(), 4 * entries.size(), constants.data() };
    VkComputePipelineCreateInfo wanted = { VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO };
    wanted.flags  = VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR | VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR;
    wanted.stage  = { VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO, nullptr, 0, VK_SHADER_STAGE_COMPUTE_BIT, shader, "main", &values };
    wanted.layout = any_layout(device);
    VkPipeline pipeline;
    CHECK(vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, &wanted, nullptr, &pipeline));
    return pipeline;
}

int main(int argc, char ** argv) {
    std::vector<uint32_t> constants;
    for (int index = 1; index < argc; ++index) {
        constants.push_back(atoi(argv[index]));
    }
    const VkDevice                    device  = open_device();
    const VkPipelineExecutableInfoKHR program = { VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR, nullptr, compile(device, constants) };

    uint32_t                                      count = 64;
    std::vector<VkPipelineExecutableStatisticKHR> figures(count, { VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR });
    CHECK(EXTENSION(vkGetPipelineExecutableStatisticsKHR)(device, &program, &count, figures.data()));
    for (uint32_t index = 0; index < count; ++index) {
        printf("%s = %llu\n", figures[index].name, (unsigned long long) figures[index].value.u64);
    }

    std::vector<std::string>                                   texts(count = 3, std::string(16 << 20, '\0'));
    std::vector<VkPipelineExecutableInternalRepresentationKHR> forms(count, { VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INTERNAL_REPRESENTATION_KHR });
    for (uint32_t index = 0; index < count; ++index) {
        forms[index].dataSize = texts[index].size();
        forms[index].pData    = texts[index].data();
    }
    CHECK(EXTENSION(vkGetPipelineExecutableInternalRepresentationsKHR)(device, &program, &count, forms.data()));
    puts(texts[count - 1].c_str());  // RADV gives two intermediate forms first
}
