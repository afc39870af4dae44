// The small kernels between a program's layers. All arrays are [rows, channels] of one dtype.
#pragma once

#include <vector>

#include "core/scratch.h"
#include "engine/program.h"

namespace ts3d::engine {

// out = relu(a + b), where `b` may be absent and `out` may be `a`.
void add_rows(const Context& context, const Array& a, const Array& b, bool relu, const Array& out);

// The gradient through a ReLU whose result was `gate`. `out` may be `grad`.
void gate_rows(const Context& context, const Array& grad, const Array& gate, const Array& out);

void activate_rows(const Context& context, Activation activation, const Array& x, const Array& out);

// `saved` is the activation's input or output. `out` may be `grad`.
void activation_grad(const Context& context, Activation activation, const Array& grad,
                     const Array& saved, const Array& out);

void join_columns(const Context& context, const std::vector<Array>& parts, const Array& whole);

// A part whose data is null is skipped.
void split_columns(const Context& context, const Array& whole, const std::vector<Array>& parts);

// Of the rows in use, in a fixed order. `sums` is [channels], of any floating dtype.
void sum_columns(const Context& context, const Array& x, const Array& count, const Array& sums);

}  // namespace ts3d::engine
