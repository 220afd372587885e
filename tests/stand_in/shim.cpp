// What torch needs for tensors on a device that is not there, and Python cannot give it.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>
#include <mutex>

using namespace c10;

namespace {

Device accelerator(kCPU);

// One device with one stream. Streams that matter are modelled in timeline.py.
template <DeviceType type>
struct OneDevice : impl::NoOpDeviceGuardImpl<type> {
  Device getDevice() const override { return accelerator; }
  Device exchangeDevice(Device) const override { return accelerator; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, accelerator); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(accelerator); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

// Host memory that counts as pinned. Like torch's own, it rounds each size up to a power of two.
struct PinnedAllocator : Allocator {
  std::mutex mutex;
  std::map<const void*, size_t> blocks;
  size_t used = 0, limit = SIZE_MAX;

  static PinnedAllocator& get() {
    static auto* only = new PinnedAllocator;
    return *only;
  }

  static void release(void* data) {
    std::lock_guard lock(get().mutex);
    get().used -= get().blocks.extract(data).mapped();
    free_cpu(data);
  }

  DataPtr allocate(size_t nbytes) override {
    size_t size = 1;
    while (size < nbytes) size *= 2;
    std::lock_guard lock(mutex);
    TORCH_CHECK(used + size <= limit, "CUDA error: out of memory");
    void* data = alloc_cpu(size);
    used += blocks[data] = size;
    return {data, data, release, Device(kCPU)};
  }

  void copy_data(void* to, const void* from, size_t count) const override { default_copy_data(to, from, count); }
};

template <class Interface>
struct Present : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::get(); }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard lock(PinnedAllocator::get().mutex);
    return PinnedAllocator::get().blocks.count(data);
  }
};

// torch keeps its hooks in a static object with no setter, so another is built in its place.
template <DeviceType type, class Interface>
void become(const Interface& hooks) {
  static_assert(sizeof(Present<Interface>) == sizeof(Interface));
  accelerator = Device(type, 0);
  new (const_cast<Interface*>(&hooks)) Present<Interface>;
  static impl::DeviceGuardImplRegistrar guard(type, new OneDevice<type>);
}

struct Label : TensorImpl {
  static constexpr auto device = &Label::device_opt_;
};

}  // namespace

extern "C" {

void install(bool is_cuda) {
  if (is_cuda) {
    become<kCUDA>(at::detail::getCUDAHooks());
  } else {
    become<kMPS>(at::detail::getMPSHooks());
    // A CUDA build must forget CUDA, as torch allows one kind of accelerator.
    new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) at::CUDAHooksInterface;
  }
}

// These say that memory is on the device, or on the CPU. No byte moves.

void relabel_storage(StorageImpl* storage, bool on_device) {
  storage->_mutable_data_ptr_no_checks().unsafe_set_device(on_device ? accelerator : Device(kCPU));
}

void relabel(TensorImpl* tensor, bool on_device) {
  relabel_storage(tensor->unsafe_storage().unsafeGetStorageImpl(), on_device);
  Device device = tensor->unsafe_storage().device();
  tensor->_change_backend_component_keys(device);
  tensor->*Label::device = device;
}

void mark_as_number(TensorImpl* tensor) { tensor->set_wrapped_number(true); }

size_t pinned_bytes() { return PinnedAllocator::get().used; }

void limit_pinned_bytes(size_t limit) { PinnedAllocator::get().limit = limit; }
}
