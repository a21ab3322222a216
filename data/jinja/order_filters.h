// The filters that compare items. Like Jinja's, they ignore case unless told.
#pragma once

#include "data/jinja/builtins.h"

namespace lockstep::jinja {

Value SortFilter(const Call& call);
Value DictSortFilter(const Call& call);
Value UniqueFilter(const Call& call);
Value MinFilter(const Call& call);
Value MaxFilter(const Call& call);

}  // namespace lockstep::jinja
