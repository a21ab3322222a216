// The filters on text that are not just a string's method.
#pragma once

#include "data/jinja/builtins.h"

namespace lockstep::jinja {

Value IntFilter(const Call& call);
Value IndentFilter(const Call& call);
Value TitleFilter(const Call& call);

}  // namespace lockstep::jinja
