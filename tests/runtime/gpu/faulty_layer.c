// A Vulkan layer that drops a command buffer, as macOS does to a slow one, or loses the device.
// A test sets the variables through ctypes. All devices of a process must be of one driver.
#include <string.h>
#include <vulkan/vk_layer.h>

// Which command buffer from now on is dropped, and at which call that can report it the device is lost.
int drop_in = 0;
int lose_in = 0;
// It stays lost until another is opened.
int is_lost = 0;

static PFN_vkGetInstanceProcAddr next_of_instance;
static PFN_vkGetDeviceProcAddr next_of_device;
static VkDevice latest;

#define NEXT(name) ((PFN_##name)next_of_device(latest, #name))

static int lost_now(void) {
    if (lose_in > 0 && --lose_in == 0) {
        // The real driver must be done with the memory that the library will now free.
        NEXT(vkDeviceWaitIdle)(latest);
        is_lost = 1;
    }
    return is_lost;
}

static VkResult QueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *infos, VkFence fence) {
    if (lost_now()) return VK_ERROR_DEVICE_LOST;
    if (count != 1) return NEXT(vkQueueSubmit)(queue, count, infos, fence);
    VkSubmitInfo info = infos[0];
    VkCommandBuffer kept[info.commandBufferCount + 1];
    info.pCommandBuffers = kept;
    info.commandBufferCount = 0;
    for (uint32_t i = 0; i < infos[0].commandBufferCount; i++) {
        if (drop_in > 0 && --drop_in == 0) continue;
        kept[info.commandBufferCount++] = infos[0].pCommandBuffers[i];
    }
    return NEXT(vkQueueSubmit)(queue, 1, &info, fence);
}

static VkResult GetFenceStatus(VkDevice device, VkFence fence) {
    return lost_now() ? VK_ERROR_DEVICE_LOST : NEXT(vkGetFenceStatus)(device, fence);
}

static VkResult WaitForFences(VkDevice device, uint32_t count, const VkFence *fences, VkBool32 all, uint64_t ns) {
    return lost_now() ? VK_ERROR_DEVICE_LOST : NEXT(vkWaitForFences)(device, count, fences, all, ns);
}

static VkResult GetSemaphoreCounterValue(VkDevice device, VkSemaphore semaphore, uint64_t *value) {
    return lost_now() ? VK_ERROR_DEVICE_LOST : NEXT(vkGetSemaphoreCounterValue)(device, semaphore, value);
}

static VkResult WaitSemaphores(VkDevice device, const VkSemaphoreWaitInfo *info, uint64_t ns) {
    return lost_now() ? VK_ERROR_DEVICE_LOST : NEXT(vkWaitSemaphores)(device, info, ns);
}

// The loader's entry in a chain of structures, which names the next layer.
static void *link_in(const void *chain, VkStructureType type) {
    const VkLayerInstanceCreateInfo *entry = chain;
    while (entry->sType != type || entry->function != VK_LAYER_LINK_INFO) entry = entry->pNext;
    return (void *)entry;
}

static VkResult CreateInstance(const VkInstanceCreateInfo *info, const VkAllocationCallbacks *memory, VkInstance *made) {
    VkLayerInstanceCreateInfo *link = link_in(info->pNext, VK_STRUCTURE_TYPE_LOADER_INSTANCE_CREATE_INFO);
    next_of_instance = link->u.pLayerInfo->pfnNextGetInstanceProcAddr;
    link->u.pLayerInfo = link->u.pLayerInfo->pNext;
    return ((PFN_vkCreateInstance)next_of_instance(NULL, "vkCreateInstance"))(info, memory, made);
}

static VkResult CreateDevice(
    VkPhysicalDevice adapter, const VkDeviceCreateInfo *info, const VkAllocationCallbacks *memory, VkDevice *made
) {
    VkLayerDeviceCreateInfo *link = link_in(info->pNext, VK_STRUCTURE_TYPE_LOADER_DEVICE_CREATE_INFO);
    PFN_vkVoidFunction create = link->u.pLayerInfo->pfnNextGetInstanceProcAddr(NULL, "vkCreateDevice");
    next_of_device = link->u.pLayerInfo->pfnNextGetDeviceProcAddr;
    link->u.pLayerInfo = link->u.pLayerInfo->pNext;
    VkResult result = ((PFN_vkCreateDevice)create)(adapter, info, memory, made);
    latest = *made;
    is_lost = 0;
    return result;
}

#define OWN(function) if (!strcmp(name, "vk" #function)) return (PFN_vkVoidFunction)function

PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *name) {
    OWN(GetDeviceProcAddr);
    OWN(QueueSubmit);
    OWN(GetFenceStatus);
    OWN(WaitForFences);
    OWN(GetSemaphoreCounterValue);
    OWN(WaitSemaphores);
    return next_of_device(device, name);
}

PFN_vkVoidFunction GetInstanceProcAddr(VkInstance instance, const char *name) {
    OWN(GetInstanceProcAddr);
    OWN(GetDeviceProcAddr);
    OWN(CreateInstance);
    OWN(CreateDevice);
    return next_of_instance ? next_of_instance(instance, name) : NULL;
}
