# The tests compress their own files.
find_package(ZLIB REQUIRED)

lockstep_test(records SOURCES record_parser_test.cc record_reader_test.cc
              DEPS lockstep_records ZLIB::ZLIB PkgConfig::zstd)
