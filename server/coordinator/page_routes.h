// The read-only page, and the JSON that it reads.
#pragma once

#include "server/monitor/http_server.h"

namespace lockstep {

class Coordinator;

HttpResponse ServePage(Coordinator& coordinator, const HttpRequest& request);

}  // namespace lockstep
