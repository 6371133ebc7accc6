// All the arithmetic. Each isa_*.cc includes this after the few operations that are its own.
#include "products.h"
// These build on products.h.
#include "attention.h"
#include "integers.h"
#include "ranking.h"

constexpr Isa Named(const char* name) {
  return {name,         RunProduct, RunRound,  RunIntegerProduct, RunFinish,
          RunAttention, RunArgmax,  RunBounds, RunFindReaching,   RunLogTotal};
}
