// A Paddle CustomDevice plug-in named "gcu": two devices of 2 GiB, on host memory.
//
// Like Enflame's, it reports no memory figures, and has no copy between devices and no all-to-all. It has no pinned
// memory either. An address carries its device in bits that no host address has, so reading one on the host crashes.
// It has four kernels; Paddle runs the others on the host, by copying.

#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "paddle/phi/capi/all.h"

namespace {

constexpr size_t kDevices = 2, kCapacity = size_t{2} << 30, kPoisonedBytes = 16 << 20, kTermFloats = 1 << 20;
constexpr int kTagShift = 56;

std::atomic<size_t> used[kDevices];
thread_local int current = 0;

uintptr_t Tag(int device) { return uintptr_t(device + 1) << kTagShift; }

bool IsOn(C_Device device, const void* address) { return uintptr_t(address) >> kTagShift == uintptr_t(device->id + 1); }

template <typename T>
T* OnHost(const T* address) {
  return reinterpret_cast<T*>(uintptr_t(address) & (Tag(0) - 1));
}

C_Status Allocate(C_Device device, void** address, size_t size) {
  if (used[device->id] + size > kCapacity) return C_FAILED;
  used[device->id] += size;
  void* memory = std::malloc(size);
  std::memset(memory, 0xff, std::min(size, kPoisonedBytes));  // NaN in every float type
  *address = reinterpret_cast<void*>(uintptr_t(memory) | Tag(device->id));
  return C_SUCCESS;
}

C_Status Free(C_Device device, void* address, size_t size) {
  used[device->id] -= size;
  std::free(OnHost(address));
  return IsOn(device, address) ? C_SUCCESS : C_ERROR;
}

template <bool kToDevice, bool kFromDevice>
C_Status Copy(C_Device device, void* to, const void* from, size_t size) {
  if (size && (IsOn(device, to) != kToDevice || IsOn(device, from) != kFromDevice)) return C_ERROR;
  std::memmove(OnHost(to), OnHost(from), size);
  return C_SUCCESS;
}

template <bool kToDevice, bool kFromDevice>
C_Status CopyOnStream(C_Device device, C_Stream, void* to, const void* from, size_t size) {
  return Copy<kToDevice, kFromDevice>(device, to, from, size);
}

// All work is done when its call returns, so streams and events have nothing to do.
template <typename... Arguments>
C_Status Done(Arguments...) {
  return C_SUCCESS;
}

template <typename Handle>
C_Status Create(C_Device, Handle* handle) {
  *handle = reinterpret_cast<Handle>(1);
  return C_SUCCESS;
}

// `y` has the batch of `x`, or none.
template <typename T>
void Matmul(const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& y, bool transpose_x,
            bool transpose_y, phi::DenseTensor* out) {
  const int64_t depth = x.dims().back(), columns = out->dims().back(), rows = x.numel() / depth;
  const int64_t matrices = y.numel() / (depth * columns);
  PD_CHECK(!transpose_x && (matrices == 1 || rows / matrices == x.dims().end()[-2]), "this product is not implemented");
  const std::vector<float> left(OnHost(x.data<T>()), OnHost(x.data<T>()) + x.numel());
  const std::vector<float> right(OnHost(y.data<T>()), OnHost(y.data<T>()) + y.numel());
  T* result = OnHost(context.Alloc<T>(out));
  for (int64_t row = 0; row < rows; ++row) {
    const float* matrix = &right[row / (rows / matrices) * depth * columns];
    for (int64_t column = 0; column < columns; ++column) {
      float sum = 0;
      for (int64_t k = 0; k < depth; ++k) {
        sum += left[row * depth + k] * matrix[transpose_y ? column * depth + k : k * columns + column];
      }
      result[row * columns + column] = T(sum);
    }
  }
}

std::vector<int64_t> Indices(const phi::DenseTensor& index, int64_t limit) {
  const int64_t count = index.numel();
  const auto read = [&](const auto* first) { return std::vector<int64_t>(OnHost(first), OnHost(first) + count); };
  const auto indices = index.dtype() == PD_DataType::INT32 ? read(index.data<int32_t>()) : read(index.data<int64_t>());
  for (const int64_t at : indices) PD_CHECK(0 <= at && at < limit, "the index is out of range");
  return indices;
}

template <typename T>
void Gather(const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& index,
            const phi::Scalar& along, phi::DenseTensor* out) {
  const std::vector<int64_t> shape = x.dims();
  const auto axis = shape.begin() + (along.to<int>() + shape.size()) % shape.size();
  const int64_t width = std::accumulate(axis + 1, shape.end(), int64_t{1}, std::multiplies());
  const std::vector<int64_t> rows = Indices(index, *axis);
  const T* source = OnHost(x.data<T>());
  T* result = OnHost(context.Alloc<T>(out));
  for (const T* end = source + x.numel(); source < end; source += *axis * width) {
    for (const int64_t row : rows) result = std::copy_n(source + row * width, width, result);
  }
}

template <typename T>
void Scatter(const phi::Context& context, const phi::DenseTensor& x, const phi::DenseTensor& index,
             const phi::DenseTensor& updates, bool overwrite, phi::DenseTensor* out) {
  PD_CHECK(overwrite, "adding is not implemented");
  const T* before = OnHost(x.data<T>());
  T* result = OnHost(context.Alloc<T>(out));
  if (result != before) std::copy_n(before, x.numel(), result);
  const int64_t rows = x.dims()[0], width = x.numel() / rows;
  const T* update = OnHost(updates.data<T>());
  for (const int64_t row : Indices(index, rows)) {
    std::copy_n(update, width, result + row * width);
    update += width;
  }
}

template <typename T>
void Contiguous(const phi::Context& context, const phi::DenseTensor& x, phi::DenseTensor* out) {
  const std::vector<int64_t> shape = x.dims(), strides = x.strides();
  std::vector<int64_t> dense(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) dense[axis - 1] = dense[axis] * shape[axis];
  out->set_strides(dense);
  out->set_offset(0);
  const T* source = OnHost(x.data<T>());
  T* result = OnHost(context.Alloc<T>(out));
  for (int64_t i = 0, count = x.numel(); i < count; ++i) {
    int64_t at = 0;
    for (size_t axis = 0; axis < shape.size(); ++axis) at += i / dense[axis] % shape[axis] * strides[axis];
    result[i] = source[at];
  }
}

// Ranks meet in a mapped file, which their unique id names.
struct Meeting {
  std::atomic<size_t> arrivals;
  float terms[kDevices][kTermFloats];
};

struct Communicator {
  size_t rank, ranks, meetings;
  Meeting* meeting;

  void Meet() {
    ++meeting->arrivals, ++meetings;
    while (meeting->arrivals < meetings * ranks) usleep(50);
  }
};

C_Status NameMeeting(C_CCLRootId* id) {
  char* path = static_cast<char*>(id->data);
  std::snprintf(path, id->sz, "%s/meeting-XXXXXX", std::getenv("CUSTOM_DEVICE_ROOT"));
  const int file = mkstemp(path);
  return ftruncate(file, sizeof(Meeting)) || close(file) ? C_FAILED : C_SUCCESS;
}

C_Status Join(size_t ranks, C_CCLRootId* id, size_t rank, C_CCLComm* handle) {
  const int file = open(static_cast<char*>(id->data), O_RDWR);
  void* meeting = mmap(nullptr, sizeof(Meeting), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  *handle = reinterpret_cast<C_CCLComm>(new Communicator{rank, ranks, 0, static_cast<Meeting*>(meeting)});
  return close(file) || meeting == MAP_FAILED ? C_FAILED : C_SUCCESS;
}

C_Status AllReduce(void* term, void* sum, size_t count, C_DataType type, C_CCLReduceOp op, C_CCLComm handle, C_Stream) {
  if (type != FLOAT32 || op != SUM || count > kTermFloats) return C_ERROR;
  Communicator& group = *reinterpret_cast<Communicator*>(handle);
  std::memcpy(group.meeting->terms[group.rank], OnHost(term), count * sizeof(float));
  group.Meet();
  float* result = OnHost(static_cast<float*>(sum));
  std::fill_n(result, count, 0.0f);
  for (size_t rank = 0; rank < group.ranks; ++rank) {
    for (size_t i = 0; i < count; ++i) result[i] += group.meeting->terms[rank][i];
  }
  group.Meet();
  return C_SUCCESS;
}

}  // namespace

PD_BUILD_PHI_KERNEL(contiguous, gcu, ALL_LAYOUT, Contiguous, float, phi::dtype::float16, phi::dtype::bfloat16) {}
PD_BUILD_PHI_KERNEL(gather, gcu, ALL_LAYOUT, Gather, float, phi::dtype::float16, phi::dtype::bfloat16) {}
PD_BUILD_PHI_KERNEL(matmul, gcu, ALL_LAYOUT, Matmul, phi::dtype::float16, phi::dtype::bfloat16) {}
PD_BUILD_PHI_KERNEL(scatter, gcu, ALL_LAYOUT, Scatter, float, phi::dtype::float16, phi::dtype::bfloat16) {}

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  mallopt(M_MMAP_THRESHOLD, 32 << 20);  // or page faults for the copies take most of the time
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  params->device_type = const_cast<char*>("gcu");
  params->sub_device_type = const_cast<char*>("host");
  C_DeviceInterface& device = *params->interface;
  device = {sizeof(device)};

  device.get_device_count = [](size_t* count) { return *count = kDevices, C_SUCCESS; };
  device.get_device_list = [](size_t* ids) { return ids[0] = 0, ids[1] = 1, C_SUCCESS; };
  device.set_device = [](C_Device chosen) { return current = chosen->id, C_SUCCESS; };
  device.get_device = [](C_Device chosen) { return chosen->id = current, C_SUCCESS; };

  device.device_min_chunk_size = [](C_Device, size_t* size) { return *size = 256, C_SUCCESS; };
  device.device_memory_allocate = Allocate;
  device.device_memory_deallocate = Free;
  device.memory_copy_h2d = Copy<true, false>;
  device.memory_copy_d2h = Copy<false, true>;
  device.memory_copy_d2d = Copy<true, true>;
  device.async_memory_copy_h2d = CopyOnStream<true, false>;
  device.async_memory_copy_d2h = CopyOnStream<false, true>;
  device.async_memory_copy_d2d = CopyOnStream<true, true>;

  device.create_stream = Create;
  device.create_event = Create;
  device.destroy_stream = device.synchronize_stream = Done;
  device.destroy_event = device.synchronize_event = Done;
  device.record_event = device.stream_wait_event = Done;
  device.synchronize_device = Done;

  device.xccl_get_unique_id_size = [](size_t* size) { return *size = 1024, C_SUCCESS; };
  device.xccl_get_unique_id = NameMeeting;
  device.xccl_comm_init_rank = Join;
  device.xccl_destroy_comm = Done;
  device.xccl_all_reduce = AllReduce;
}
