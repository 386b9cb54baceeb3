// Stands in for libvulkan and libcuda, as far as runtime/host/gpu_probe.py goes. With CRASH, the driver is broken.
// With HELPER, it starts a process that stays for as long as that file does.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <unistd.h>
#include <vulkan/vulkan_core.h>

extern "C" {

VkResult vkCreateInstance(const VkInstanceCreateInfo * info, const VkAllocationCallbacks *, VkInstance *) {
#ifdef CRASH
    abort();
#endif
#ifdef HELPER
    if (fork() == 0) {
        while (access(HELPER, F_OK) == 0) {
            usleep(100'000);
        }
        _exit(0);
    }
#endif
    printf("a driver's chatter");
    return info->sType == VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO ? VK_SUCCESS : VK_ERROR_INITIALIZATION_FAILED;
}

VkResult vkEnumeratePhysicalDevices(VkInstance, uint32_t * count, VkPhysicalDevice * devices) {
    const VkPhysicalDeviceType kinds[] = { VK_PHYSICAL_DEVICE_TYPE_CPU, VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU, VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU };
    for (*count = 0; *count < 3; ++*count) {
        devices[*count] = reinterpret_cast<VkPhysicalDevice>(kinds[*count]);
    }
    return VK_SUCCESS;
}

void vkGetPhysicalDeviceProperties(VkPhysicalDevice device, VkPhysicalDeviceProperties * properties) {
    static_assert(sizeof(*properties) <= 1024);
    properties->deviceType = VkPhysicalDeviceType(reinterpret_cast<uintptr_t>(device));
    sprintf(properties->deviceName, "Fake %d", properties->deviceType);
}

void vkGetPhysicalDeviceMemoryProperties(VkPhysicalDevice, VkPhysicalDeviceMemoryProperties * memory) {
    static_assert(sizeof(*memory) <= 520);
    memory->memoryHeapCount = 2;
    memory->memoryHeaps[0]  = { 8'000'000'000, 0 };
    memory->memoryHeaps[1]  = { 6'000'000'000, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT };
}

int cuInit(unsigned) { return 0; }

int cuDriverGetVersion(int * version) { return *version = 12090, 0; }

int cuDeviceGetCount(int * count) { return *count = 1, 0; }

int cuDeviceGetName(char * name, int, int) { return strcpy(name, "Fake CUDA"), 0; }

int cuDeviceTotalMem_v2(size_t * bytes, int) { return *bytes = 5'000'000'000, 0; }

int cuDeviceGetAttribute(int * value, int, int) { return *value = 0, 0; }
}
