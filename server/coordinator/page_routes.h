// The read-only page, and the JSON that it reads.
#pragma once

#include "server/access/access.h"
#include "server/monitor/http_server.h"

namespace lockstep {

class Coordinator;

HttpResponse ServePage(Coordinator& coordinator, const Caller& caller,
                       const HttpRequest& request);

}  // namespace lockstep
