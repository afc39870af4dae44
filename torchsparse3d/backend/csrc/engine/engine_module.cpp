// The executor's binding, which gives it memory from torch. engine/run.py and backward.py call it.
#include "core/cpython.h"  // before any system header

#include <numeric>
#include <tuple>
#include <utility>

#include "core/tensors.h"
#include "engine/capsule.h"
#include "engine/executor.h"

namespace ts3d {
namespace {

using namespace engine;

// Tensors that the run has let go of since it last allocated.
using Spares = std::vector<std::pair<Array, PyObject*>>;

struct HeldTensor : Storage {
  PyObject* tensor = nullptr;
  Array whole;                 // as it was allocated
  std::weak_ptr<Spares> home;  // while the run that made it goes on

  ~HeldTensor() override {
    if (const auto spares = home.lock(); spares && tensor) {
      spares->emplace_back(whole, tensor);
      return;
    }
    const WithGil held;
    Py_XDECREF(tensor);
  }
};

// Asking torch costs as much as a launch, and a layer's output often has the shape of one that was
// just freed. Other spares go back first, so that the peak of memory is the same.
class TorchAllocator : public Allocator {
 public:
  explicit TorchAllocator(PyObject* empties) : empties_(empties) {}
  ~TorchAllocator() { drop_spares(); }

  Buffer allocate(DType dtype, const Ints& shape) override {
    const auto held = std::make_shared<HeldTensor>();
    const auto fits = [&](const auto& spare) {
      const Array& array = spare.first;
      return array.dtype == dtype && std::equal(array.shape, array.shape + array.dims, shape.values,
                                                shape.values + shape.size);
    };
    if (const auto found = std::find_if(spares_->begin(), spares_->end(), fits);
        found != spares_->end()) {
      std::tie(held->whole, held->tensor) = *found;
      spares_->erase(found);
    } else {
      const WithGil gil;
      drop_spares();
      held->tensor = make(dtype, shape).release();
      int device = kNoDevice;
      held->whole = read_tensor(held->tensor, device);
    }
    held->array = held->whole;
    held->is_own = true;
    held->home = spares_;
    return held;
  }

  Slots allocate_vectors(DType dtype, const std::vector<int64_t>& sizes) override {
    const WithGil gil;
    // Unlike views, its pieces count their edits separately.
    static PyObject* const split = interned("unsafe_split_with_sizes");
    drop_spares();
    const Owned all = make(dtype, {std::accumulate(sizes.begin(), sizes.end(), int64_t(0))});
    const Owned pieces = owned(PyObject_CallMethodObjArgs(
        all.get(), split, to_list(sizes, PyLong_FromLongLong).get(), nullptr));
    int device = kNoDevice;
    char* data = static_cast<char*>(read_tensor(all.get(), device).data);
    Slots vectors;
    for (int64_t size : sizes) {
      const auto held = std::make_shared<HeldTensor>();
      held->tensor = Py_NewRef(checked(PyTuple_GetItem(pieces.get(), vectors.size())));
      held->array = {std::exchange(data, data + size * element_bytes(dtype)), dtype, 1, {size}};
      vectors.push_back(held);
    }
    return vectors;
  }

 private:
  // `new` takes two thirds of the time of `new_empty`.
  Owned make(DType dtype, const Ints& shape) {
    static PyObject* const name = interned("new");
    TS3D_REQUIRE(shape.size > 0);
    Owned& maker = makers_[int(dtype)];
    if (!maker)
      maker = owned(PyObject_GetAttr(checked(PyTuple_GetItem(empties_, int(dtype))), name));
    return owned(PyObject_Call(maker.get(), to_tuple(shape).get(), nullptr));
  }

  void drop_spares() {
    for (const auto& spare : *spares_) Py_DECREF(spare.second);
    spares_->clear();
  }

  PyObject* empties_;
  Owned makers_[int(DType::Unknown)];
  const std::shared_ptr<Spares> spares_ = std::make_shared<Spares>();
};

// Moves the tensors out of a list, so that each can be freed as soon as it has been used.
Slots take_slots(PyObject* list, int& device) {
  Slots slots(checked(PyList_Size(list)));
  for (size_t i = 0; i < slots.size(); ++i) {
    PyObject* tensor = checked(PyList_GetItem(list, i));
    if (tensor == Py_None) continue;
    const auto held = std::make_shared<HeldTensor>();
    try {
      held->array = read_tensor(tensor, device);
      held->tensor = Py_NewRef(tensor);
    } catch (const std::invalid_argument&) {  // a hook may unpack a saved tensor with any strides
      held->tensor = owned(PyObject_CallMethod(tensor, "contiguous", nullptr)).release();
      held->array = read_tensor(held->tensor, device);
    }
    slots[i] = held;
  }
  checked(PyList_SetSlice(list, 0, PY_SSIZE_T_MAX, nullptr));
  return slots;
}

PyObject* new_list(const std::vector<int>& numbers) {
  return to_list(numbers, PyLong_FromLong).release();
}

PyObject* new_list(const Slots& slots) {
  const auto tensor_in = [](const Buffer& slot) {
    return Py_NewRef(slot ? static_cast<HeldTensor&>(*slot).tensor : Py_None);
  };
  return to_list(slots, tensor_in).release();
}

const Segment& segment_of(const Program& program, int number) {
  TS3D_REQUIRE(number >= 0 && size_t(number) < program.segments.size());
  return program.segments[number];
}

// The fields of `Segment` in engine/backward.py.
PyObject* describe(const Segment& s) {
  return Py_BuildValue("NNNNNN", new_list(s.inputs), new_list(s.outputs), new_list(s.saved),
                       new_list(s.unsaved), new_list(s.maps), new_list(s.reversed_maps));
}

// The fields of `Block` in engine/second_order.py.
PyObject* describe(const Block& b) {
  PyObject* conv =
      !b.conv ? Py_NewRef(Py_None)
              : Py_BuildValue("iiiiii", b.conv->map, b.conv->weight, b.conv->bias,
                              int(b.conv->layout), int(b.conv->out_channels), int(b.conv->groups));
  PyObject* norm = !b.norm ? Py_NewRef(Py_None)
                           : Py_BuildValue("iiiiidi", b.norm->gamma, b.norm->beta, b.norm->mean,
                                           b.norm->variance, b.norm->count, b.norm->epsilon,
                                           int(b.norm->from_batch));
  PyObject* activation = !b.activation
                             ? Py_NewRef(Py_None)
                             : Py_BuildValue("id", int(b.activation->kind), b.activation->factor);
  return Py_BuildValue("iiNNiiNN", b.output, b.input, conv, norm, b.residual, int(b.relu),
                       new_list(b.parts), activation);
}

// Runs `body(context, allocator)` without the GIL. `empties` has a tensor of each DType on the
// device.
template <typename Body>
void execute(PyObject* empties, int device, Body&& body) {
  read_tensor(checked(PyTuple_GetItem(empties, 0)), device);
  TorchAllocator allocator(empties);
  const Context context = current_context(device);
  const WithoutGil released;
  run_on_device(context, [&](const Context& on_device) { body(on_device, allocator); });
}

PyObject* forward(PyObject* args) {
  PyObject *empties, *capsule, *slot_list;
  if (!PyArg_ParseTuple(args, "OOO", &empties, &capsule, &slot_list)) return nullptr;
  Program& program = program_in(capsule);
  int device = kNoDevice;
  Slots slots = take_slots(slot_list, device);
  TS3D_REQUIRE(int(slots.size()) == program.slot_count());
  plan(program, slots);
  std::vector<SetSize> sizes;
  execute(empties, device, [&](const Context& context, Allocator& allocator) {
    sizes = run_forward(context, allocator, program, slots);
  });
  const auto pair = [](const SetSize& size) {
    return to_tuple({size.rows, size.samples}).release();
  };
  const auto fields = [](const Segment& segment) { return describe(segment); };
  return Py_BuildValue("NNN", new_list(slots), to_list(sizes, pair).release(),
                       to_list(program.segments, fields).release());
}

PyObject* backward(PyObject* args) {
  PyObject *empties, *capsule, *slot_list, *grad_list, *streams;
  int number, may_overwrite;
  if (!PyArg_ParseTuple(args, "OOiOOpO", &empties, &capsule, &number, &slot_list, &grad_list,
                        &may_overwrite, &streams))
    return nullptr;
  const Program& program = program_in(capsule);
  const Segment& segment = segment_of(program, number);
  BackwardOptions options{bool(may_overwrite)};
  options.side_streams.size = read_sequence(streams, options.side_streams.values, Ints::kMaxSize);
  int device = kNoDevice;
  Slots slots = take_slots(slot_list, device), given = take_slots(grad_list, device);
  TS3D_REQUIRE(int(slots.size()) == program.slot_count() && given.size() == segment.outputs.size());
  Slots grads(slots.size()), results;
  for (size_t i = 0; i < given.size(); ++i) grads[segment.outputs[i]] = std::move(given[i]);
  execute(empties, device, [&](const Context& context, Allocator& allocator) {
    run_backward(context, allocator, program, segment, options, slots, grads);
  });
  for (int slot : segment.inputs) results.push_back(grads[slot]);
  return new_list(results);
}

}  // namespace

// run_program(empties, program, slots) empties `slots`. It returns the slots after the run, the
// rows and samples of each set, and the segments.
PyObject* run_program(PyObject*, PyObject* args) {
  return with_python_errors("run_program", [&] { return forward(args); });
}

// describe_segment(program, segment) lists its blocks that have a gradient.
PyObject* describe_segment(PyObject*, PyObject* args) {
  return with_python_errors("describe_segment", [&]() -> PyObject* {
    PyObject* capsule;
    int number;
    if (!PyArg_ParseTuple(args, "Oi", &capsule, &number)) return nullptr;
    const Program& program = program_in(capsule);
    const Segment& segment = segment_of(program, number);
    std::vector<const Block*> blocks;
    for (int i = segment.begin; i < segment.end; ++i) {
      if (program.needs_grad[program.blocks[i].output]) blocks.push_back(&program.blocks[i]);
    }
    return to_list(blocks, [](const Block* block) { return describe(*block); }).release();
  });
}

// run_segment_backward(empties, program, segment, slots, grads, may_overwrite, side_streams)
// empties `slots` and `grads`, and returns the gradients of the segment's inputs.
PyObject* run_segment_backward(PyObject*, PyObject* args) {
  return with_python_errors("run_segment_backward", [&] { return backward(args); });
}

}  // namespace ts3d
