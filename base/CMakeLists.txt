lockstep_library(base
  SOURCES allowed_paths.cc buckets.cc cache_folder.cc checksum.cc dtype.cc
          durable_file.cc file.cc file_lock.cc
          file_pattern.cc file_stamp.cc folder_entry.cc incoming_file.cc
          sha256.cc staged_folder.cc input_file.cc json.cc logging.cc
          machine.cc
          nccl_settings.cc network.cc mxfp4.cc nf4.cc secrets.cc signals.cc status.cc subprocess.cc
          text.cc text_decoder.cc units.cc
  DEPS absl::status absl::statusor absl::strings fmt::fmt nlohmann_json::nlohmann_json
       OpenSSL::Crypto spdlog::spdlog PkgConfig::utf8proc PkgConfig::xxhash Threads::Threads)
if(LOCKSTEP_SANITIZE)
  # Tests convert every element that they make or check.
  set_source_files_properties(dtype.cc PROPERTIES COMPILE_OPTIONS -O1)
else()
  # Whole models pass through them.
  set_source_files_properties(dtype.cc mxfp4.cc nf4.cc PROPERTIES COMPILE_OPTIONS -O3)
endif()
