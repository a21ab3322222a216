#include "server/monitor/page_files.h"

namespace lockstep {
namespace {

constexpr const char* kPageHtml =
#include "page/index.html.inc"
    ;
constexpr const char* kPageScript =
#include "page/page.js.inc"
    ;
constexpr const char* kChartScript =
#include "page/chart.js.inc"
    ;
constexpr const char* kElementsScript =
#include "page/elements.js.inc"
    ;
constexpr const char* kPageStyle =
#include "page/page.css.inc"
    ;

}  // namespace

std::optional<HttpResponse> FindPageFile(std::string_view path) {
  if (path == "/") return {{200, kPageHtml, "text/html; charset=utf-8"}};
  for (const auto& [name, script] : {std::pair{"/page.js", kPageScript},
                                     {"/chart.js", kChartScript},
                                     {"/elements.js", kElementsScript}}) {
    if (path == name) return {{200, script, "text/javascript; charset=utf-8"}};
  }
  if (path == "/page.css")
    return {{200, kPageStyle, "text/css; charset=utf-8"}};
  return std::nullopt;
}

}  // namespace lockstep
