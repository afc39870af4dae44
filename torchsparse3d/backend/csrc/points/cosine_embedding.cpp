// The cosine embedding criterion and its slope, in one pass.
#include "core/for_each.h"

namespace ts3d {

template <typename T>
void score_similarities(const Context& context, int64_t count, const T* similarities,
                        const bool* similar, T margin, T* losses, T* slopes) {
  const auto score = TS3D_LAMBDA(int64_t i) {
    const T value = similarities[i];
    losses[i] = similar[i] ? 1 - value : relu(value - margin);
    slopes[i] = value != value ? value : similar[i] ? T(-1) : T(value >= margin);
  };
  for_each(context, count, score, 32768);
}

void cosine_embedding_criterion(const Context& context, Array similarities, Array similar,
                                double margin, Array losses, Array slopes) {
  dispatch_real(similarities.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const int64_t count = similarities.numel();
    score_similarities(context, count, similarities.as<T>(), similar.as<bool>({count}), T(margin),
                       losses.as<T>({count}), slopes.as<T>({count}));
  });
}
TS3D_EXPORT(cosine_embedding_criterion);

}  // namespace ts3d
