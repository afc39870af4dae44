// On nvcc's include path only. From 2.41 on glibc declares sinpi and cospi, and from 2.42 on rsqrt,
// in a way that clashes with the same names in CUDA's headers up to 13.1. This hides C23's new
// functions, which no kernel takes from glibc. It has no guard, like the header that it wraps.
#include_next <bits/libc-header-start.h>

#undef __GLIBC_USE_IEC_60559_FUNCS_EXT_C23
#define __GLIBC_USE_IEC_60559_FUNCS_EXT_C23 0
