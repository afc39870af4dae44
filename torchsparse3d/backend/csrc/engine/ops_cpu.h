// The ops of `Recorder` in engine/recorder.py, for tensors on any device. They are native because
// in Python, checking and noting a layer takes longer than most layers run.
//
// Each takes real or pending features and returns pending ones. It returns None for anything that a
// program cannot hold or that is wrong: the caller then takes the plain path, which has the errors.
// An op first reads its operands, which may run Python or another thread, and so may end the
// program. Only if the same one is still open does it add to it.
#pragma once

#include "core/cpython.h"  // before any system header

#include <optional>

#include "engine/operands_cpu.h"

namespace ts3d {
namespace {

// Larger windows have their own ways to save memory, in geometry/.
constexpr int64_t kMostTaps = 125, kMostStride = 8;
// Of a program that is run only to start the GPU.
constexpr int kFewestConvolutions = 5;
// Past this many weights, a matrix product is faster in torch than as a convolution of one tap.
constexpr int64_t kLargestMatrix = 1 << 18;
// On the CPU, torch's vector code takes more than these faster.
constexpr int64_t kMostScalarExponentials = 1 << 13;

// Checkpointing runs its region again, with no watcher, and needs the same saved tensors.
bool must_run_plainly(const RecorderObject& recorder) {
  return ask(given.has_dispatch_mode) ||
         (recorder.watches_torch && ask(given.has_saved_tensor_hooks));
}

class Op {
 public:
  explicit Op(PyObject* self) : self_(self), recorder_(*reinterpret_cast<RecorderObject*>(self)) {}

  // convolve(feats, weight, bias, kernel_map, layout, groups)
  Owned convolve(PyObject* const* args) {
    return convolution(args[0], args[1], args[2], args[3], WeightLayout(integer(args[4])),
                       integer(args[5]), false, false);
  }

  // multiply(feats, weight, bias, sites, layout): a matrix product, as a convolution of
  // one tap. Real features need their `sites`.
  Owned multiply(PyObject* const* args) {
    return product(args[0], args[1], args[2], args[3], WeightLayout(integer(args[4])), false);
  }

  Owned product(PyObject* feats, PyObject* weight, PyObject* bias, PyObject* sites,
                WeightLayout layout, bool in_place) {
    const Features x = read(feats);
    if (x.sites.get() != Py_None) sites = x.sites.get();
    refuse_unless(sites != Py_None);
    const Owned kernel_map =
        owned(PyTuple_Pack(5, sites, sites, given.pointwise, Py_False, Py_None));
    return convolution(feats, weight, bias, kernel_map.get(), layout, 1, in_place, true);
  }

  // max_pool(feats, kernel_map), where no gradient is recorded.
  Owned max_pool(PyObject* const* args) {
    const auto field = [&](int number) { return checked(PyTuple_GetItem(args[1], number)); };
    const Ints window = read_window(field(2));
    Features x = open_pending(args[0]);
    refuse_unless(!record().modes.with_grad && window[0] * window[1] * window[2] <= kMostTaps);
    refuse_unless(x.sites.get() == field(0));
    Block step;
    step.input = x.slot;
    step.pool = KernelMap{set_of(field(0)), set_of(field(1)), window, false, kNone, kNone};
    const Owned result = result_for(x, false);
    x.sites = Owned(Py_NewRef(field(1)));
    x.rows = record().rows_of(step.pool->outputs);
    return hand_out(result, record().add_step(step, "max pool"), x);
  }

  // normalize(feats, module, sites): what `normalize` in nn/modules/norm.py does.
  Owned normalize(PyObject* const* args) {
    return norm_module(args[0], attribute(args[1], TS3D_NAME("__dict__")).get(), args[2], false,
                       false);
  }

  // A BatchNorm1d with the attributes `own`.
  Owned norm_module(PyObject* feats, PyObject* own, PyObject* sites, bool as_torch, bool in_place) {
    Features x = open_for(feats);
    if (sites != Py_None) x.sites = Owned(Py_NewRef(sites));
    PyObject *parameters = item(own, TS3D_NAME("_parameters")),
             *buffers = item(own, TS3D_NAME("_buffers"));
    refuse_unless(real(item(own, TS3D_NAME("num_features"))) == x.channels);
    const bool training = is_true(item(own, TS3D_NAME("training")));
    const bool ignores = training && !is_true(item(own, TS3D_NAME("track_running_stats")));
    const auto buffer = [&](PyObject* name) { return ignores ? Py_None : item(buffers, name); };
    PyObject* momentum = item(own, TS3D_NAME("momentum"));
    NormOperands norm{{item(parameters, TS3D_NAME("weight")), item(parameters, TS3D_NAME("bias")),
                       buffer(TS3D_NAME("running_mean")), buffer(TS3D_NAME("running_var"))},
                      training ? buffer(TS3D_NAME("num_batches_tracked")) : Py_None,
                      momentum == Py_None ? -1 : real(momentum),
                      real(item(own, TS3D_NAME("eps")))};
    norm.from_batch = training || norm.vectors[2] == Py_None;
    return batch_norm(x, norm, as_torch, in_place);
  }

  // normalize_as_torch(feats, gamma, beta, mean, variance, counter, momentum, epsilon, training)
  Owned normalize_as_torch(PyObject* const* args) {
    const Features x = open_for(args[0]);
    const NormOperands norm{{args[1], args[2], args[3], args[4]},
                            args[5],
                            real(args[6]),
                            real(args[7]),
                            is_true(args[8])};
    return batch_norm(x, norm, true, false);
  }

  // relu(feats, in_place)
  Owned relu(PyObject* const* args) { return rectify(args[0], is_true(args[1])); }

  Owned rectify(PyObject* feats, bool in_place) {
    const Features x = open_pending(feats);
    Block step;
    step.input = x.slot;
    step.relu = true;
    const Owned result = result_for(x, in_place);
    return hand_out(result, record().add_step(step, "relu"), x);
  }

  // activate(feats, kind, factor, in_place)
  Owned activate(PyObject* const* args) {
    return activation(args[0], Activation::Kind(integer(args[1])), real(args[2]), is_true(args[3]));
  }

  Owned activation(PyObject* feats, Activation::Kind kind, double factor, bool in_place) {
    const Features x = open_pending(feats);
    Block step;
    step.input = x.slot;
    step.activation = Activation{kind, factor, in_place && kind <= Activation::kElu};
    const bool is_small = x.rows != kNone && x.rows * x.channels <= kMostScalarExponentials;
    refuse_unless(step.activation->factor > 0 &&
                  (x.device >= 0 || kind == Activation::kLeakyRelu || is_small));
    const Owned result = result_for(x, in_place);
    return hand_out(result, record().add_step(step, "activation"), x);
  }

  // add(feats, other, in_place)
  Owned add(PyObject* const* args) { return sum(args[0], args[1], is_true(args[2])); }

  Owned sum(PyObject* first, PyObject* second, bool in_place) {
    PyObject* const both[] = {first, second};
    const std::vector<Features> terms = open_alike(both, 2);
    refuse_unless(terms[0].channels == terms[1].channels && (!in_place || terms[0].is_pending()));
    const Features& like = terms[!terms[0].is_pending()];
    const Owned result = result_for(like, in_place);
    Block step;
    step.input = slot_of(terms[0]);
    step.residual = slot_of(terms[1]);
    return hand_out(result, record().add_step(step, "add"), like);
  }

  // concatenate(tuple of features)
  Owned concatenate(PyObject* const* args) {
    const Py_ssize_t count = checked(PyTuple_Size(args[0]));
    refuse_unless(count <= kMostParts);
    PyObject* tensors[kMostParts];
    for (int i = 0; i < count; ++i) tensors[i] = PyTuple_GetItem(args[0], i);
    std::vector<Features> parts = open_alike(tensors, int(count));
    const Owned result = result_for(parts[0], false);
    Block step;
    int64_t channels = 0;
    for (const Features& part : parts)
      step.parts.push_back(slot_of(part)), channels += part.channels;
    Features& like =
        *std::find_if(parts.begin(), parts.end(), [](auto& p) { return p.is_pending(); });
    like.channels = channels;
    return hand_out(result, record().add_step(step, "cat"), like);
  }

  // derive(pending_sites, source, window, clip) returns the numbers of both sets.
  Owned derive(PyObject* const* args) {
    const Ints window = read_window(args[2]), clip = read_bounds(args[3]);
    refuse_unless(window[0] * window[1] * window[2] <= kMostTaps);
    const bool is_known = recorder_.record && recorder_.record->find_set(args[1]) != kNone;
    open(is_known ? recorder_.record->modes.device : device_of(args[1]));
    const int source = set_of(args[1]);
    return owned(
        Py_BuildValue("ii", record().add_derived_set(args[0], source, window, clip), source));
  }

  Owned convolution(PyObject* feats, PyObject* weight_tensor, PyObject* bias_tensor,
                    PyObject* kernel_map, WeightLayout layout, int64_t groups, bool in_place,
                    bool is_product) {
    const auto field = [&](int number) { return checked(PyTuple_GetItem(kernel_map, number)); };
    PyObject *inputs = field(0), *outputs = field(1);
    KernelMap map{kNone, kNone, read_window(field(2)), is_true(field(3))};
    check_window(map, inputs == outputs);
    const Operand weight(weight_tensor);
    Features x = read(feats);
    refuse_unless(weight.is_contiguous && weight.device == x.device && groups > 0);
    const int64_t channels = out_channels(weight, layout, map, groups, x.channels);
    const bool is_wide = x.dtype == DType::Float64 || weight.dtype == DType::Float64;
    const std::optional<DType> cast = is_wide ? std::nullopt : autocast_dtype(x.device);
    const DType dtype = cast.value_or(weight.dtype);
    refuse_unless(cast ? x.device >= 0 : x.dtype == dtype);
    if (bias_tensor != Py_None) {
      const Operand bias(bias_tensor);
      refuse_unless(bias.dims == 1 && bias.numel() == channels && bias.is_contiguous &&
                    bias.device == x.device && (cast || bias.dtype == dtype));
    }
    // On CUDA, torch's float32 products have a precision setting of their own.
    refuse_unless(!is_product || (weight.numel() <= kLargestMatrix &&
                                  (x.device < 0 || element_bytes(dtype) == 2)));
    const bool allow_tf32 = x.device >= 0 && dtype == DType::Float32 && ask(given.uses_tf32);
    Owned input(Py_NewRef(x.tensor.get()));
    if (x.dtype != dtype) {
      PyObject* target = PyTuple_GetItem(torch.dtypes, int(dtype));
      input = owned(PyObject_CallMethodObjArgs(input.get(), TS3D_NAME("to"), target, nullptr));
    }

    start_gpu_if_due();
    const Owned table = table_unless_known(kernel_map, map);
    x = open_for(input.get());
    map.inputs = set_of(inputs), map.outputs = set_of(outputs);
    const int64_t input_rows = record().rows_of(map.inputs);
    refuse_unless(x.rows == input_rows && (x.rows != kNone || x.sites.get() == inputs));
    const Owned result = result_for(x, in_place);

    Record& open = record();
    int number = open.find_map(map.inputs, map.outputs, map.window, map.transposed);
    if (number == kNone) number = open.add_map(map, kernel_map, table.get());
    Block step;
    step.input = slot_of(x);
    step.conv = Convolution{number,
                            open.add_slot(weight_tensor),
                            open.add_slot(bias_tensor),
                            layout,
                            channels,
                            groups,
                            allow_tf32,
                            dtype};
    x.sites = Owned(Py_NewRef(outputs));
    x.rows = open.rows_of(map.outputs), x.channels = channels;
    return hand_out(result, open.add_step(step, "convolution", weight_tensor), x);
  }

  // Its weight must be [taps, in, out], or [in, out] for a product.
  Owned matrix_convolution(PyObject* feats, PyObject* weight, PyObject* kernel_map, bool in_place,
                           bool is_product) {
    const Operand matrices(weight);
    const Ints window = read_window(checked(PyTuple_GetItem(kernel_map, 2)));
    refuse_unless(matrices.dims == (is_product ? 2 : 3) &&
                  matrices.shape[matrices.dims - 2] == read(feats).channels &&
                  (is_product ? 1 : matrices.shape[0]) == window[0] * window[1] * window[2]);
    return convolution(feats, weight, Py_None, kernel_map, WeightLayout::kMatrix, 1, in_place,
                       is_product);
  }

  // Call it when anyone's code may have run.
  void forget_modes() { modes_.reset(), casts_.reset(); }

 private:
  struct Cast {
    int device;
    std::optional<DType> dtype;
  };

  struct NormOperands {
    PyObject* vectors[4];  // gamma, beta, mean and variance
    PyObject* batches;
    double momentum, epsilon;
    bool from_batch;
  };

  Record& record() const {
    refuse_unless(recorder_.record && recorder_.generation == generation_);
    return *recorder_.record;
  }

  Owned call_back(PyObject* name, PyObject* argument = nullptr) const {
    return owned(PyObject_CallMethodObjArgs(self_, name, argument, nullptr));
  }

  void flush(const char* reason) const {
    call_back(TS3D_NAME("flush"), owned(PyUnicode_FromString(reason)).get());
  }

  static int device_of(PyObject* sites) {
    const detail::TensorFacts coords =
        detail::facts_of(attribute(sites, TS3D_NAME("coords")).get());
    return coords.is_cuda ? coords.device : -1;
  }

  Modes current_modes(int device) const {
    refuse_unless(!must_run_plainly(recorder_));
    Modes modes{device, ask(given.is_grad_enabled), ask(given.is_in_inference), nullptr};
    if (device >= 0) {
      const Owned handle = owned(PyObject_CallFunction(given.current_stream, "i", device));
      modes.stream = checked(PyLong_AsVoidPtr(handle.get()));
    }
    return modes;
  }

  void open(int device) {
    if (!modes_ || modes_->device != device) modes_ = current_modes(device);
    const Modes modes = *modes_;
    if (recorder_.record && !(recorder_.record->modes == modes))
      flush("a change of device, stream or gradient mode");
    if (!recorder_.record) {
      refuse_unless(is_true(call_back(TS3D_NAME("may_begin")).get()));
      recorder_.record = new Record(modes);
    }
    generation_ = recorder_.generation;
  }

  Features read(PyObject* tensor) const {
    Features x{Owned(Py_NewRef(tensor)), Owned(Py_NewRef(Py_None))};
    if (type_of(tensor) == given.pending_type) {
      const ValueObject& value = value_of(tensor);
      if (value.recorder == self_ && value.generation == recorder_.generation) {
        x.sites = Owned(Py_NewRef(value.sites));
        x.slot = int(value.slot), x.device = int(value.device);
        x.rows = value.rows, x.channels = value.channels, x.dtype = value.dtype;
        return x;
      }
      checked(PyObject_IsInstance(tensor, given.tensor_type));  // which computes it
    }
    const Operand real(tensor);
    refuse_unless(real.dims == 2 && real.shape[1] > 0);
    if (!real.is_contiguous)
      x.tensor = owned(PyObject_CallMethodObjArgs(tensor, TS3D_NAME("contiguous"), nullptr));
    x.edits = integer(
        owned(PyObject_CallFunctionObjArgs(given.edit_count, x.tensor.get(), nullptr)).get());
    x.rows = real.shape[0], x.channels = real.shape[1];
    x.dtype = real.dtype, x.device = real.device;
    return x;
  }

  // The features, as the open program sees them.
  Features open_for(PyObject* tensor) {
    Features x = read(tensor);
    const int64_t before = recorder_.generation;
    open(x.device);
    return x.is_pending() && before != generation_ ? read(tensor) : std::move(x);
  }

  // A row-wise op is worth recording only if it continues a program.
  Features open_pending(PyObject* tensor) {
    refuse_unless(type_of(tensor) == given.pending_type);
    Features x = open_for(tensor);
    refuse_unless(x.is_pending());
    return x;
  }

  // One of them must be pending, and the others must have its rows, dtype and device.
  std::vector<Features> open_alike(PyObject* const* tensors, int count) {
    const auto is_pending = [](PyObject* tensor) { return type_of(tensor) == given.pending_type; };
    PyObject* const* found = std::find_if(tensors, tensors + count, is_pending);
    refuse_unless(found != tensors + count);
    const Features first = open_pending(*found);
    std::vector<Features> all;
    for (int i = 0; i < count; ++i) {
      const Features& x = all.emplace_back(read(tensors[i]));
      refuse_unless(x.dtype == first.dtype && x.device == first.device && x.rows == first.rows &&
                    (x.rows != kNone || x.sites == first.sites));
    }
    return all;
  }

  int slot_of(const Features& x) const {
    return x.is_pending() ? x.slot : record().input_slot(x.tensor.get(), x.edits);
  }

  int set_of(PyObject* sites) const {
    const int known = record().find_set(sites);
    if (known != kNone) return known;
    const SitesFacts facts = read_sites(sites);
    return record().add_set(sites, facts);
  }

  // The object that will stand for a result. A pending tensor has no views, so it can be reused.
  Owned result_for(const Features& x, bool in_place) const {
    if (in_place && x.is_pending()) return Owned(Py_NewRef(x.tensor.get()));
    // So can one that its user has dropped, which is quicker than making another.
    if (Owned dropped = record().dropped_result()) {
      PyObject* const count = given.weak_reference_count;
      if (!is_true(owned(PyObject_CallFunctionObjArgs(count, dropped.get(), nullptr)).get()))
        return dropped;
    }
    return owned(PyObject_CallNoArgs(given.tensor_type));
  }

  Owned hand_out(const Owned& result, int slot, const Features& like) const {
    if (type_of(result.get()) != given.pending_type) {
      const Owned value =
          owned(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(given.value_type), 0));
      reinterpret_cast<ValueObject*>(value.get())->recorder = Py_NewRef(self_);
      checked(PyObject_GenericSetAttr(result.get(), TS3D_NAME("_value"), value.get()));
      checked(PyObject_SetAttr(result.get(), TS3D_NAME("__class__"), given.pending_type));
      record().add_result(result.get());
    }
    ValueObject& value = value_of(result.get());
    value.generation = generation_, value.slot = slot, value.device = like.device;
    value.rows = like.rows, value.channels = like.channels, value.dtype = like.dtype;
    Py_XDECREF(std::exchange(value.sites, Py_NewRef(like.sites.get())));
    return Owned(Py_NewRef(result.get()));
  }

  // Of a weight or a bias that autocast may round.
  std::optional<DType> autocast_dtype(int device) {
    if (casts_ && casts_->device == device) return casts_->dtype;
    PyObject* kind = device < 0 ? TS3D_NAME("cpu") : TS3D_NAME("cuda");
    const auto call = [&](PyObject* f) {
      return owned(PyObject_CallFunctionObjArgs(f, kind, nullptr));
    };
    casts_ = Cast{device};
    if (is_true(call(given.is_autocast_enabled).get()))
      casts_->dtype =
          DType(checked(PySequence_Index(torch.dtypes, call(given.autocast_dtype).get())));
    return casts_->dtype;
  }

  static int64_t out_channels(const Array& weight, WeightLayout layout, const KernelMap& map,
                              int64_t groups, int64_t inputs) {
    refuse_unless(weight.numel() > 0 && weight.dims >= 2 && weight.dims <= 5);
    if (layout == WeightLayout::kMatrix) {
      const int64_t rows = inputs * map.window[0] * map.window[1] * map.window[2];
      refuse_unless(weight.numel() % rows == 0);
      return weight.numel() / rows;
    }
    const bool is_torch = layout == WeightLayout::kTorch;
    refuse_unless(!is_torch || weight.dims == 5);
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t size = axis < weight.dims - 2 ? weight.shape[axis + 1 + is_torch] : 1;
      refuse_unless(size == map.window[axis]);
    }
    const int64_t leading = weight.shape[0],
                  trailing = groups * weight.shape[is_torch ? 1 : weight.dims - 1];
    const bool starts_with_inputs = is_torch && map.transposed;
    refuse_unless(leading % groups == 0 && inputs == (starts_with_inputs ? leading : trailing));
    return starts_with_inputs ? trailing : leading;
  }

  static void check_window(const KernelMap& map, bool keeps_sites) {
    const Ints& w = map.window;
    refuse_unless(w[0] * w[1] * w[2] <= kMostTaps && w[3] * w[4] * w[5] <= kMostStride);
    // The backward pass reads such a map's own table in reverse.
    for (int axis = 0; axis < 3 && keeps_sites; ++axis)
      refuse_unless(!map.transposed && w[3 + axis] == 1 &&
                    w[9 + axis] * (w[axis] - 1) == 2 * w[6 + axis]);
  }

  // The GPU then works while Python records on.
  void start_gpu_if_due() {
    const Record* open = recorder_.record;
    if (!open || open->modes.device < 0 || open->convolutions < kFewestConvolutions) return;
    // On a large input a few layers are enough to keep it busy.
    const bool is_early = recorder_.generation == 0 && open->rows_of(0) > kManyRows;
    if ((!is_early && open->convolutions < recorder_.start_after) || !open->ends_with_block())
      return;
    recorder_.start_after *= 2;
    flush("enough work to start the GPU");
  }

  // The cached table of a map that the program does not have yet, or None.
  Owned table_unless_known(PyObject* kernel_map, const KernelMap& map) const {
    if (const Record* open = recorder_.record) {
      const int inputs = open->find_set(PyTuple_GetItem(kernel_map, 0));
      const int outputs = open->find_set(PyTuple_GetItem(kernel_map, 1));
      const auto is_pending = [&](int set) { return set != kNone && open->rows_of(set) == kNone; };
      if (is_pending(inputs) || is_pending(outputs) ||
          open->find_map(inputs, outputs, map.window, map.transposed) != kNone)
        return Owned(Py_NewRef(Py_None));
    }
    return call_back(TS3D_NAME("find_table"), kernel_map);
  }

  // With `as_torch`, it takes only what `torch.nn.functional.batch_norm` would.
  Owned batch_norm(const Features& x, const NormOperands& norm, bool as_torch, bool in_place) {
    if (as_torch) {
      refuse_unless(norm.momentum >= 0 && norm.epsilon > 0);
      refuse_unless(norm.from_batch ? x.rows == kNone || x.rows > 1 : norm.vectors[2] != Py_None);
    }
    std::optional<DType> common;
    for (PyObject* tensor : norm.vectors) {
      if (tensor == Py_None) continue;
      const Operand vector(tensor);
      refuse_unless(vector.dims == 1 && vector.numel() == x.channels && vector.is_contiguous &&
                    vector.device == x.device);
      const bool is_mixed = vector.dtype == DType::Float32 && element_bytes(x.dtype) == 2;
      refuse_unless(!as_torch || (vector.dtype == common.value_or(vector.dtype) &&
                                  (vector.dtype == x.dtype || is_mixed)));
      common = vector.dtype;
    }
    const auto [gamma, beta, mean, variance] = norm.vectors;
    refuse_unless((mean == Py_None) == (variance == Py_None));
    PyObject* batches = norm.from_batch ? norm.batches : Py_None;
    if (batches != Py_None) {
      refuse_unless(type_of(batches) == given.tensor_type);
      const detail::TensorFacts counter = detail::facts_of(batches);
      refuse_unless(counter.array.dims == 0 && counter.array.dtype == DType::Int64 &&
                    (counter.is_cuda ? counter.device == x.device : x.device < 0));
    }
    const Owned count =
        x.sites.get() == Py_None
            ? call_back(TS3D_NAME("count_for"), owned(PyLong_FromLongLong(x.rows)).get())
            : attribute(x.sites.get(), TS3D_NAME("count"));
    const Owned result = result_for(x, in_place);

    Record& open = record();
    Block step;
    step.input = slot_of(x);
    step.norm =
        BatchNorm{open.add_slot(gamma),    open.add_slot(beta),    open.add_slot(mean),
                  open.add_slot(variance), open.add_slot(batches), open.count_slot(count.get()),
                  norm.momentum,           norm.epsilon,           norm.from_batch};
    if (as_torch && norm.from_batch && x.rows == kNone) open.check_batch(x.sites.get(), batches);
    return hand_out(result, open.add_step(step, "batch norm", gamma == Py_None ? mean : gamma), x);
  }

  PyObject* self_;
  RecorderObject& recorder_;
  std::optional<Modes> modes_;
  std::optional<Cast> casts_;
  int64_t generation_ = kNone;  // of the program that `open` has opened
};

}  // namespace
}  // namespace ts3d
