// An ExecuTorch backend that hands every request to Python. __init__.py is the other half.

#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>

#include <vector>

using namespace executorch::runtime;

namespace {

struct Bridge final : BackendInterface {
  void* (*load)(const void* blob, size_t size, const NamedDataMap* data) = nullptr;
  bool (*call)(void* handle, EValue** args, size_t count) = nullptr;
  void (*close)(void* handle) = nullptr;

  bool is_available() const override { return load != nullptr; }

  Result<DelegateHandle*> init(
      BackendInitContext& context, FreeableBuffer* blob, ArrayRef<CompileSpec>) const override {
    void* handle = load(blob->data(), blob->size(), context.get_named_data_map());
    blob->Free();
    if (!handle) return Error::DelegateInvalidCompatibility;
    return handle;
  }

  Error execute(BackendExecutionContext&, DelegateHandle* handle, Span<EValue*> args) const override {
    return call && call(handle, args.data(), args.size()) ? Error::Ok : Error::Internal;
  }

  void destroy(DelegateHandle* handle) const override {
    if (close) close(handle);
  }
};

// Never freed: a method may be destroyed after this library's statics are.
Bridge& bridge = *new Bridge;

}  // namespace

extern "C" {

bool etwgpu_register() { return register_backend({"WgpuBackend", &bridge}) == Error::Ok; }

void etwgpu_connect(decltype(Bridge::load) load, decltype(Bridge::call) call, decltype(Bridge::close) close) {
  bridge.load = load, bridge.call = call, bridge.close = close;
}

void etwgpu_data(const NamedDataMap* map, const char* key, void (*take)(const void*, size_t)) {
  if (!map) return;
  if (auto found = map->get_data(key); found.ok()) take(found->data(), found->size());
}

// The rank of a tensor, after which `layout` has each dimension's size and stride. -1 is an integer,
// which `layout` then starts with, and -2 anything else.
int etwgpu_get(EValue* value, int* dtype, int64_t* layout, void** data) {
  if (value->isInt()) return layout[0] = value->toInt(), -1;
  if (!value->isTensor()) return -2;
  auto tensor = value->toTensor();
  for (int i = 0; i < tensor.dim(); i++) layout[2 * i] = tensor.size(i), layout[2 * i + 1] = tensor.strides()[i];
  *dtype = static_cast<int>(tensor.scalar_type()), *data = tensor.mutable_data_ptr();
  return tensor.dim();
}

// Resizes a tensor, or with a rank of -1 sets an integer.
bool etwgpu_set(EValue* value, const int64_t* sizes, int rank) {
  if (rank < 0) return *value = EValue(sizes[0]), true;
  std::vector<executorch::aten::SizesType> shape(sizes, sizes + rank);
  return value->isTensor() && resize_tensor(value->toTensor(), {shape.data(), shape.size()}) == Error::Ok;
}
}
