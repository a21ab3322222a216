pkg_check_modules(curl REQUIRED IMPORTED_TARGET libcurl)

lockstep_library(hub
  SOURCES http_client.cc hub_cache.cc hub_client.cc hub_download.cc
          hub_settings.cc repo_name.cc
  DEPS lockstep_base absl::time PkgConfig::curl)
