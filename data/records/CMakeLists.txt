find_package(ZLIB REQUIRED)
pkg_check_modules(zstd REQUIRED IMPORTED_TARGET GLOBAL libzstd)

lockstep_library(records
  SOURCES byte_stream.cc json_splitter.cc record_flags.cc record_keys.cc record_options.cc
          pair_context.cc preference_record.cc python_literal.cc record_parser.cc record_reader.cc
          record_shape.cc stored_values.cc table_rows.cc text_stream.cc token_record.cc turn_parser.cc
  DEPS lockstep_base lockstep_jinja ZLIB::ZLIB PkgConfig::zstd)
# Has zlib take its input as const.
target_compile_definitions(lockstep_records PRIVATE ZLIB_CONST)
