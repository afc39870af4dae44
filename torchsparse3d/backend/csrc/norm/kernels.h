// Batch norm's entry points, which each module defines for its device. See batch_norm.h.
#pragma once

#include "core/binding.h"

namespace ts3d {

void batch_norm(const Context& context, Array x, Array count, Array gamma, Array beta, Array mean,
                Array variance, Array batches, double momentum, double epsilon, bool from_batch,
                Array residual, bool relu, Array out, Array saved);

// `x_grad` or `residual_grad` may be `out_grad`. On CUDA, `x_grad` or `out_again` may be `x`.
void batch_norm_grad(const Context& context, Array out_grad, Array x, Array out, Array count,
                     Array saved, bool from_batch, bool relu, Array x_grad, Array residual_grad,
                     Array gamma_grad, Array beta_grad, Array out_again);

}  // namespace ts3d
