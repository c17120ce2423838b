// Included before every file. Apple's math.h asks float.h for INFINITY alone, after which the guard
// of libc++ 22's float.h would hide FLT_MAX and the rest.
#include <__float_infinity_nan.h>
#include <float.h>
