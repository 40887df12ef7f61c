// For `verify`, when a rule comes without its header. It follows the checker's own stand-ins.
// The recorder has one set of primitives for both systems, so their helpers differ in name.
namespace rules::pir {
#include "common.h"
#include "pir.h"
#include "prim.h"
}  // namespace rules::pir

#ifdef BNGRAPH_OPERATOR
namespace rules::prim {
#include "common.h"
#include "prim.h"
}  // namespace rules::prim
#endif
