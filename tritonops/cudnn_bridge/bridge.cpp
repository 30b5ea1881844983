// A C interface to cuDNN's LRN and padding transform. It needs neither Python nor libtorch.
// Every entry point returns null, or a message that stays valid until the thread's next call.

#include <cudnn.h>
#include <dlfcn.h>

#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

namespace {

void check(cudnnStatus_t status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  char detail[512] = "";
  cudnnGetLastErrorString(detail, sizeof detail);
  throw std::runtime_error(std::string(call) + " failed with " + cudnnGetErrorString(status) + " " + detail);
}
#define CHECK(function, ...) check(function(__VA_ARGS__), #function)

template <typename Body>
const char* guarded(Body body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

template <typename T, cudnnStatus_t (*Create)(T*), cudnnStatus_t (*Destroy)(T)>
class Owned {
 public:
  Owned() { check(Create(&value_), "creating a cuDNN object"); }
  ~Owned() { Destroy(value_); }
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  operator T() const { return value_; }

 private:
  T value_{};
};

using Handle = Owned<cudnnHandle_t, cudnnCreate, cudnnDestroy>;
using LrnDescriptor = Owned<cudnnLRNDescriptor_t, cudnnCreateLRNDescriptor, cudnnDestroyLRNDescriptor>;
using TensorDescriptor = Owned<cudnnTensorDescriptor_t, cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor>;
using TransformDescriptor = Owned<cudnnTensorTransformDescriptor_t, cudnnCreateTensorTransformDescriptor,
                                  cudnnDestroyTensorTransformDescriptor>;

// cudnnCreate allocates, which would end a graph capture unless this thread is exempt from it.
class CaptureExemption {
 public:
  CaptureExemption() { swap(); }
  ~CaptureExemption() { swap(); }

 private:
  void swap() {
    static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
    if (!driver) return;
    reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuThreadExchangeStreamCaptureMode"))(&mode_);
  }
  int mode_ = cudaStreamCaptureModeRelaxed;
};

// Runs `launch` with the device's handle, set to `stream`. The device must be current. A handle
// serves one thread at a time, and launches only queue work, so one lock is enough.
template <typename Launch>
const char* on_stream(int device, cudaStream_t stream, Launch launch) {
  static std::mutex mutex;
  static auto& handles = *new std::map<int, Handle>;  // never freed: CUDA may be gone at exit
  return guarded([&] {
    std::lock_guard lock(mutex);
    if (!handles.count(device)) {
      CaptureExemption exemption;
      handles[device];
    }
    CHECK(cudnnSetStream, handles.at(device), stream);
    launch(handles.at(device));
  });
}

struct Signature {
  explicit Signature(int type) : type(static_cast<cudnnDataType_t>(type)) {}
  virtual ~Signature() = default;

  void describe(const TensorDescriptor& tensor, int rank, const int* shape) const {
    CHECK(cudnnSetTensorNdDescriptorEx, tensor, CUDNN_TENSOR_NCHW, type, rank, shape);
  }
  // Blending factors are doubles for double tensors and floats for all others.
  const void* factor(int value) const {
    static const float floats[] = {0, 1};
    static const double doubles[] = {0, 1};
    return type == CUDNN_DATA_DOUBLE ? static_cast<const void*>(doubles + value) : floats + value;
  }
  const cudnnDataType_t type;
};

struct Lrn : Signature {
  using Signature::Signature;
  LrnDescriptor norm;
  TensorDescriptor tensor;
};

struct Pad : Signature {
  using Signature::Signature;
  TransformDescriptor transform;
  TensorDescriptor source, target;
};

}  // namespace

extern "C" {

size_t bridge_cudnn_version() { return cudnnGetVersion(); }

void bridge_free(Signature* signature) { delete signature; }

const char* bridge_describe_lrn(Signature** result, int type, const int* shape, int size, double alpha, double beta,
                                double k) {
  return guarded([&] {
    auto lrn = std::make_unique<Lrn>(type);
    CHECK(cudnnSetLRNDescriptor, lrn->norm, size, alpha, beta, k);
    lrn->describe(lrn->tensor, 4, shape);
    *result = lrn.release();
  });
}

// Forward into `target` or, given y and grad, backward.
const char* bridge_lrn(const Signature* signature, int device, cudaStream_t stream, const void* x, const void* y,
                       const void* grad, void* target) {
  const auto& lrn = *static_cast<const Lrn*>(signature);
  return on_stream(device, stream, [&](cudnnHandle_t handle) {
    if (grad) {
      CHECK(cudnnLRNCrossChannelBackward, handle, lrn.norm, CUDNN_LRN_CROSS_CHANNEL_DIM1, lrn.factor(1), lrn.tensor, y,
            lrn.tensor, grad, lrn.tensor, x, lrn.factor(0), lrn.tensor, target);
    } else {
      CHECK(cudnnLRNCrossChannelForward, handle, lrn.norm, CUDNN_LRN_CROSS_CHANNEL_DIM1, lrn.factor(1), lrn.tensor, x,
            lrn.factor(0), lrn.tensor, target);
    }
  });
}

const char* bridge_describe_pad(Signature** result, int type, int rank, const int* source, const int* target,
                                const int* before) {
  return guarded([&] {
    auto pad = std::make_unique<Pad>(type);
    std::vector<int> after(rank);
    for (int axis = 0; axis < rank; ++axis) after[axis] = target[axis] - source[axis] - before[axis];
    CHECK(cudnnSetTensorTransformDescriptor, pad->transform, rank, CUDNN_TENSOR_NCHW, before, after.data(), nullptr,
          CUDNN_TRANSFORM_FOLD);
    pad->describe(pad->source, rank, source);
    pad->describe(pad->target, rank, target);
    *result = pad.release();
  });
}

// The one use of cudnnTransformTensorEx, which cuDNN 9 marks as deprecated.
const char* bridge_pad(const Signature* signature, int device, cudaStream_t stream, const void* source, void* target) {
  const auto& pad = *static_cast<const Pad*>(signature);
  return on_stream(device, stream, [&](cudnnHandle_t handle) {
    CHECK(cudnnTransformTensorEx, handle, pad.transform, pad.factor(1), pad.source, source, pad.factor(0), pad.target,
          target);
  });
}

}  // extern "C"
