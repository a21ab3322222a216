find_package(ZLIB REQUIRED)
pkg_check_modules(zstd REQUIRED IMPORTED_TARGET GLOBAL libzstd)

lockstep_library(records
  SOURCES byte_stream.cc json_splitter.cc record_flags.cc record_keys.cc record_options.cc
          preference_record.cc record_parser.cc record_reader.cc table_rows.cc text_stream.cc turn_parser.cc
  DEPS lockstep_base lockstep_chat ZLIB::ZLIB PkgConfig::zstd)
# Has zlib take its input as const.
target_compile_definitions(lockstep_records PRIVATE ZLIB_CONST)
